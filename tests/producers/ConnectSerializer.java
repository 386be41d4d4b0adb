// Reads rows as CSV from standard input, and serializes them with Kafka Connect's JsonConverter and Debezium's Envelope.
// Writes four lines for each row: a prediction and a label for Connect, then an insert and an update for Debezium.

import io.debezium.data.Envelope;
import io.debezium.data.VariableScaleDecimal;
import io.debezium.time.MicroTimestamp;
import java.io.*;
import java.math.BigDecimal;
import java.time.Instant;
import java.util.Map;
import org.apache.kafka.connect.data.*;
import org.apache.kafka.connect.json.JsonConverter;

public class ConnectSerializer {
    static SchemaBuilder buildFeatureSchema() {
        return SchemaBuilder.struct().field("load", Schema.FLOAT64_SCHEMA).field("size", Decimal.schema(4))
            .field("idle", Decimal.schema(4)).field("zone", Schema.STRING_SCHEMA);
    }

    static Struct buildRow(Schema schema, String[] cells) {
        return new Struct(schema).put("load", Double.valueOf(cells[3]))
            .put("size", new BigDecimal(cells[4]).setScale(4))
            .put("idle", new BigDecimal(cells[5]).setScale(4)).put("zone", cells[6]).put("trip_id", cells[0]);
    }

    public static void main(String[] arguments) throws IOException {
        Schema predictionSchema = buildFeatureSchema().field("trip_id", Schema.STRING_SCHEMA)
            .field("scored_at", Timestamp.SCHEMA)
            .field("predicted_minutes", Schema.FLOAT64_SCHEMA).build();
        Schema labelSchema = SchemaBuilder.struct().field("trip_id", Schema.STRING_SCHEMA)
            .field("ended_at", Timestamp.SCHEMA)
            .field("minutes", Decimal.schema(4)).build();
        Schema rowSchema = buildFeatureSchema().optional().field("trip_id", Schema.STRING_SCHEMA)
            .field("created_at", MicroTimestamp.schema())
            .field("predicted_minutes", VariableScaleDecimal.schema())
            .field("actual_minutes", Decimal.builder(4).optional().build()).build();
        Schema sourceSchema = SchemaBuilder.struct().field("table", Schema.STRING_SCHEMA)
            .field("ts_ms", Schema.INT64_SCHEMA).build();
        Envelope envelope = Envelope.defineSchema().withName("db.trips.Envelope").withRecord(rowSchema)
            .withSource(sourceSchema).build();
        JsonConverter converter = new JsonConverter();
        converter.configure(Map.of("schemas.enable", "true"), false);
        PrintStream out = new PrintStream(new BufferedOutputStream(System.out));

        for (String line : new BufferedReader(new InputStreamReader(System.in)).lines().toList()) {
            String[] cells = line.split(",");  // id, timestampMs, labelMs, load, size, idle, zone, prediction, label
            long timestampMs = Long.parseLong(cells[1]), labelMs = Long.parseLong(cells[2]);
            BigDecimal label = new BigDecimal(cells[8]).setScale(4);
            Struct prediction = VariableScaleDecimal.fromLogical(VariableScaleDecimal.schema(), new BigDecimal(cells[7]));
            Struct before = buildRow(rowSchema, cells).put("created_at", timestampMs * 1000)
                .put("predicted_minutes", prediction);
            Struct after = buildRow(rowSchema, cells).put("created_at", timestampMs * 1000)
                .put("predicted_minutes", prediction)
                .put("actual_minutes", label);
            for (Struct value : new Struct[] {
                buildRow(predictionSchema, cells).put("scored_at", new java.util.Date(timestampMs))
                    .put("predicted_minutes", Double.valueOf(cells[7])),
                new Struct(labelSchema).put("trip_id", cells[0]).put("ended_at", new java.util.Date(labelMs))
                    .put("minutes", label),
                envelope.create(before, new Struct(sourceSchema).put("table", "trips").put("ts_ms", timestampMs),
                    Instant.now()),
                envelope.update(before, after, new Struct(sourceSchema).put("table", "trips").put("ts_ms", labelMs),
                    Instant.now()),
            }) {
                out.println(new String(converter.fromConnectData("topic", value.schema(), value)));
            }
        }
        out.flush();
    }
}
