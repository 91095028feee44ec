import com.netflix.conductor.client.exception.ConductorClientException;
import com.netflix.conductor.common.metadata.workflow.StartWorkflowRequest;
import io.orkes.conductor.client.ApiClient;
import io.orkes.conductor.client.http.OrkesSchedulerClient;
import io.orkes.conductor.client.model.SaveScheduleRequest;
import io.orkes.conductor.client.model.TagObject;
import java.util.List;
import java.util.Set;

/** Every scheduler call of Conductor's Java client. Arguments: the API's URL, and a key secret or "". */
public class Client {
    static final String NAME = "java/1";
    static final String YEARLY = "0 0 9 1 1 *";

    public static void main(String[] arguments) {
        var builder = ApiClient.builder().basePath(arguments[0]);
        if (!arguments[1].isEmpty()) {
            builder.credentials("any", arguments[1]);
        }
        var client = new OrkesSchedulerClient(builder.build());

        var start = new StartWorkflowRequest().withName("report").withVersion(1);
        client.saveSchedule(new SaveScheduleRequest().name(NAME).cronExpression(YEARLY).startWorkflowRequest(start));
        expect(true, client.getSchedule(NAME).getNextRunTime() > System.currentTimeMillis());
        expect(List.of(NAME), client.getAllSchedules("report").stream().map(found -> found.getName()).toList());

        client.pauseSchedule(NAME, "maintenance");
        expect("maintenance", client.getSchedule(NAME).getPausedReason());
        client.resumeSchedule(NAME);
        expect(false, client.getSchedule(NAME).getPaused());
        expect(Set.of("missing"), client.pauseSchedulers(List.of(NAME, "missing")).getBulkErrorResults().keySet());
        expect(true, client.getSchedule(NAME).getPaused());
        expect(List.of(NAME), client.resumeSchedulers(List.of(NAME)).getBulkSuccessfulResults());

        var team = new TagObject().key("team").value("billing").type(TagObject.TypeEnum.METADATA);
        var tier = new TagObject().key("tier").value(1);
        client.setSchedulerTags(List.of(team, tier), NAME);
        client.deleteSchedulerTags(List.of(tier), NAME);
        expect(List.of(team), client.getSchedulerTags(NAME));
        expect("billing", client.getSchedule(NAME).getTags().get(0).getValue());

        expect(3, client.getNextFewSchedules(YEARLY, null, null, 3).size());
        var records = client.search(0, 10, "scheduleName:ASC,state:ASC", "*", null).getResults();
        var states = records.stream().map(record -> record.getState().name()).toList();
        expect(List.of("EXECUTED", "FAILED", "FAILED", "POLLED"), states);

        client.pauseAllSchedules();
        client.resumeAllSchedules();
        client.requeueAllExecutionRecords();
        client.deleteSchedule(NAME);
        try {
            expect("a 404", client.getSchedule(NAME));
        } catch (ConductorClientException refusal) {
            expect(404, refusal.getStatus());
        }
        System.out.println("done");
        System.exit(0);
    }

    static void expect(Object expected, Object found) {
        if (!expected.equals(found)) {
            new AssertionError("expected " + expected + ", found " + found).printStackTrace();
            System.exit(1);
        }
    }
}
