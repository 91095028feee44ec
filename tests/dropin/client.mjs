// Every scheduler call of Conductor's JavaScript client. Arguments: the API's URL, and a key secret or "".
import assert from "node:assert/strict";
import { createConductorClient, InvalidCronExpression, SchedulerClient } from "@io-orkes/conductor-javascript";

const [serverUrl, keySecret] = process.argv.slice(2);
const connection = await createConductorClient({ serverUrl, ...(keySecret && { keyId: "any", keySecret }) });
const client = new SchedulerClient(connection);
const [name, cronExpression] = ["js/1", "0 0 9 1 1 *"];

await client.saveSchedule({ name, cronSchedules: [{ cronExpression }], startWorkflowRequest: { name: "report" } });
const saved = await client.getSchedule(name);
assert.ok(saved.nextRunTime > Date.now());
await client.saveSchedule(saved);
assert.deepEqual(await client.getAllSchedules("report"), [saved]);

await client.pauseSchedule(name, "maintenance");
assert.equal((await client.getSchedule(name)).pausedReason, "maintenance");
await client.resumeSchedule(name);
assert.equal((await client.getSchedule(name)).paused, false);

const tags = [{ key: "team", value: "billing" }, { key: "tier", value: "1" }];
await client.setSchedulerTags(tags, name);
await client.deleteSchedulerTags(tags.slice(1), name);
assert.deepEqual(await client.getSchedulerTags(name), tags.slice(0, 1));

// It has no method for bulk calls, so this goes through its transport.
const security = [{ name: "X-Authorization", type: "apiKey" }];
const bulk = await connection.put({ url: "/api/scheduler/bulk/pause", body: [name], security, throwOnError: true });
assert.deepEqual(bulk.data, { bulkErrorResults: {}, bulkSuccessfulResults: [name] });

assert.equal((await client.getNextFewSchedules(cronExpression)).length, 3);
await assert.rejects(client.previewNext("bad"), InvalidCronExpression);
assert.equal((await client.search(0)).totalHits, 4);
const { results } = await client.search(0, 10, "", "polled", "state IN (FAILED)");
assert.deepEqual(results.map((record) => record.runState), ["skipped"]);

await client.pauseAllSchedules();
await client.resumeAllSchedules();
await client.requeueAllExecutionRecords();
await client.deleteSchedule(name);
await assert.rejects(client.getSchedule(name), /not found/);
process.stdout.write("done\n", () => process.exit());
