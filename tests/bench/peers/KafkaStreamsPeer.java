import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.time.Duration;
import java.util.Properties;
import org.apache.kafka.clients.producer.ProducerConfig;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.StreamsConfig;
import org.apache.kafka.streams.kstream.JoinWindows;
import org.apache.kafka.streams.kstream.KStream;

/**
 * Kafka Streams pairing the "paid" and "shipped" events of each order, exactly once, from "events" to "starts".
 *
 * <p>Each event is parsed once, and travels on as its text. It keeps no history and would not notice an event that was
 * sent twice. Argument: the brokers.
 */
public final class KafkaStreamsPeer {
    private static final ObjectMapper MAPPER = new ObjectMapper();

    private record Half(String type, String order, String json) {
        static Half of(String json) {
            try {
                var root = MAPPER.readTree(json);
                return new Half(root.get("type").textValue(), root.get("data").get("order").textValue(), json);
            } catch (IOException failure) {
                throw new UncheckedIOException(failure);
            }
        }
    }

    public static void main(String[] arguments) {
        var topology = new StreamsBuilder();
        KStream<String, Half> halves = topology.<String, String>stream("events").mapValues(Half::of);
        var week = JoinWindows.ofTimeDifferenceWithNoGrace(Duration.ofDays(7));
        only("paid", halves).join(only("shipped", halves), (a, b) -> '[' + a + ',' + b + ']', week).to("starts");

        var streams = new KafkaStreams(topology.build(), settings(arguments[0]));
        streams.setStateListener((state, previous) -> {
            if (state == KafkaStreams.State.RUNNING) {
                System.out.println("peer is ready");
            }
        });
        streams.start();
    }

    private static KStream<String, String> only(String type, KStream<String, Half> halves) {
        return halves
            .filter((key, half) -> type.equals(half.type()))
            .selectKey((key, half) -> half.order())
            .mapValues(Half::json);
    }

    private static Properties settings(String brokers) {
        var settings = new Properties();
        settings.put(StreamsConfig.APPLICATION_ID_CONFIG, "peer");
        settings.put(StreamsConfig.BOOTSTRAP_SERVERS_CONFIG, brokers);
        settings.put(StreamsConfig.STATE_DIR_CONFIG, System.getProperty("user.dir") + "/state");
        settings.put(StreamsConfig.PROCESSING_GUARANTEE_CONFIG, StreamsConfig.EXACTLY_ONCE_V2);
        settings.put(StreamsConfig.NUM_STREAM_THREADS_CONFIG, Runtime.getRuntime().availableProcessors());
        settings.put(StreamsConfig.DEFAULT_KEY_SERDE_CLASS_CONFIG, Serdes.StringSerde.class);
        settings.put(StreamsConfig.DEFAULT_VALUE_SERDE_CLASS_CONFIG, Serdes.StringSerde.class);
        settings.put(StreamsConfig.producerPrefix(ProducerConfig.BATCH_SIZE_CONFIG), 256 * 1024);
        return settings;
    }
}
