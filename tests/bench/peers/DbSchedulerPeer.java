import com.github.kagkarlsson.scheduler.Scheduler;
import com.github.kagkarlsson.scheduler.task.CompletionHandler.OnCompleteReschedule;
import com.github.kagkarlsson.scheduler.task.helper.Tasks;
import com.github.kagkarlsson.scheduler.task.schedule.Schedules;
import com.zaxxer.hikari.HikariDataSource;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.time.Duration;
import org.apache.hc.client5.http.classic.HttpClient;
import org.apache.hc.client5.http.impl.classic.HttpClients;
import org.apache.hc.client5.http.impl.io.PoolingHttpClientConnectionManagerBuilder;
import org.apache.hc.core5.http.ContentType;
import org.apache.hc.core5.http.HttpResponse;
import org.apache.hc.core5.http.io.support.ClassicRequestBuilder;

/**
 * db-scheduler POSTing each due row of the task "post" to the path in its instance id, then moving it a day on.
 *
 * <p>Set up for speed: lock-and-fetch polling far ahead of the workers, no task data, no cron to evaluate and no
 * history. Arguments: JDBC URL, sink URL.
 */
public final class DbSchedulerPeer {
    private static final int WORKERS = 10;

    public static void main(String[] arguments) throws InterruptedException {
        var database = new HikariDataSource();
        database.setJdbcUrl(arguments[0]);
        database.setMaximumPoolSize(WORKERS + 3);

        var connections = PoolingHttpClientConnectionManagerBuilder.create().setMaxConnPerRoute(WORKERS).build();
        var client = HttpClients.createMinimal(connections);
        var daily = Schedules.fixedDelay(Duration.ofDays(1));
        var task = Tasks.custom("post", Void.class).execute((instance, context) -> {
            post(client, arguments[1], instance.getId());
            return new OnCompleteReschedule<>(daily);
        });

        Scheduler.create(database, task)
            .threads(WORKERS)
            .pollingInterval(Duration.ofMillis(100))
            .pollUsingLockAndFetch(4, 20)
            .build()
            .start();
        System.out.println("peer is ready");
        Thread.sleep(Long.MAX_VALUE);
    }

    private static void post(HttpClient client, String sink, String path) {
        var request = ClassicRequestBuilder.post(sink + path)
            .setEntity("{\"path\":\"" + path + "\"}", ContentType.APPLICATION_JSON)
            .build();
        try {
            client.execute(request, HttpResponse::getCode);
        } catch (IOException failure) {
            throw new UncheckedIOException(failure);
        }
    }
}
