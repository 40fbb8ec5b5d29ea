// AG-UI's own client, which checks the order of events and warns of anything that it has to repair.
import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { writeFileSync } from "node:fs";
import { afterEach, test } from "node:test";
import { HttpAgent } from "@ag-ui/client";
import { eventually, superviseFor, url } from "./support.mjs";

const warnings = [];
console.warn = (...words) => warnings.push(words.join(" "));
afterEach(() => assert.deepEqual(warnings.splice(0), []));

class Chat extends HttpAgent {
  events = [];

  constructor({ app = "open", ...options } = {}) {
    super({ url: `${url}/${app}/v1/ag-ui`, ...options });
    this.subscribe({ onEvent: ({ event }) => void this.events.push(event) });
  }

  say(content, parameters) {
    this.addMessage({ id: randomUUID(), role: "user", content });
    return this.runAgent(parameters);
  }

  resume(entry) {
    return this.runAgent({ resume: this.pendingInterrupts.map(({ id }) => ({ interruptId: id, ...entry })) });
  }

  again() {
    return new Chat({ url: this.url, threadId: this.threadId, headers: this.headers });
  }

  async reloaded() {
    const chat = this.again();
    await chat.runAgent();
    return chat;
  }

  get answer() {
    return this.messages.at(-1).content;
  }

  get outcome() {
    return this.events.at(-1).outcome;
  }

  custom(name) {
    return this.events.filter((event) => event.name === name && event.type === "CUSTOM").map((event) => event.value);
  }
}

const outline = (chat) =>
  chat.messages.map(({ id, role, content, toolCalls, toolCallId }) => [id, role, content, toolCalls, toolCallId]);
const assertSameAfterReload = async (chat) => assert.deepEqual(outline(await chat.reloaded()), outline(chat));

test("text, reasoning, calls, results, progress and files", async () => {
  const chat = new Chat();
  const picture = { type: "image", source: { type: "data", value: "aGk=", mimeType: "image/png" } };
  await chat.say([{ type: "text", text: "hello" }, picture]);
  assert.equal(chat.answer, "Seen 2 image/png");
  await chat.say("tools");
  assert.equal(chat.answer, "Results: 4 boxes We sell no gin.");
  const [reasoning, calling, found, failed] = chat.messages.slice(3);
  assert.deepEqual([reasoning.content, calling.content, failed.content], ["Hm.", "Looking.", "We sell no gin."]);
  assert.deepEqual(calling.toolCalls[0].function, { name: "stock", arguments: '{"product":"tea"}' });
  assert.equal(found.content[1].source.mimeType, "image/png");
  assert.equal(chat.custom("progress")[0].text, "Counting.");
  await assertSameAfterReload(chat);
});

test("a failover takes back what was broken, and keeps the client's own messages", async () => {
  const chat = new Chat({ initialMessages: [{ id: "greeting", role: "assistant", content: "Welcome." }] });
  await chat.say("failover");
  assert.ok(chat.events.some((event) => event.delta === "false "));
  assert.deepEqual(
    chat.messages.map((message) => message.content),
    ["Welcome.", "failover", "", "Seen 1"],
  );
});

for (const scene of ["refund", "delegate"]) {
  test(`${scene}: edited after a reload, and cancelled`, async () => {
    let chat = new Chat();
    await chat.say(scene);
    chat = await chat.reloaded();
    const [{ reason, toolCallId }] = chat.pendingInterrupts;
    const call = chat.messages.flatMap((message) => message.toolCalls ?? []).find(({ id }) => id === toolCallId);
    assert.deepEqual([reason, call.function.arguments], ["tool_call", '{"euros":5}']);
    await chat.resume({ status: "resolved", payload: { approved: true, editedArgs: { euros: 2 } } });
    assert.match(chat.answer, /Refunded 2\.$/);
    assert.ok(chat.messages.some((message) => message.toolCallId === toolCallId));
    await chat.say(scene);
    await chat.resume({ status: "cancelled" });
    assert.match(chat.answer, /It did not run\.$/);
  });
}

test("a supervisor decides", async () => {
  const owner = randomUUID();
  const chat = new Chat({ threadId: "1", app: "supervised", headers: { "x-user": owner } });
  await chat.say("refund");
  await chat.resume({ status: "resolved" });
  assert.equal(chat.pendingInterrupts[0].reason, "spanwise:approver");
  await superviseFor(owner);
  await chat.resume({ status: "resolved" });
  assert.deepEqual([chat.answer, chat.pendingInterrupts], ["Results: Refunded 5.", []]);
  await assertSameAfterReload(chat);
});

test("tools that run in the client", async () => {
  const chat = new Chat();
  await chat.say("theme", { tools: [{ name: "theme", description: "Set the theme.", parameters: { type: "object" } }] });
  chat.addMessage({ id: "set", role: "tool", toolCallId: chat.outcome.pendingToolCallIds[0], content: "Set." });
  await chat.runAgent();
  assert.deepEqual(
    chat.messages.map((message) => message.content),
    ["theme", undefined, "Set.", "Results: Set."],
  );
  await chat.say("both");
  const toolCallId = chat.messages.at(-1).toolCalls[0].id;
  chat.addMessage({ id: "lost", role: "tool", toolCallId, content: "", error: "No signal." });
  await chat.resume({ status: "resolved", payload: { approved: true } });
  assert.equal(chat.answer, "Results: No signal. Refunded 5.");
});

test("a hidden tool, and a handoff", async () => {
  const chat = new Chat();
  await chat.say("hidden");
  assert.deepEqual([chat.messages[1].toolCalls[0].function.arguments, chat.messages[2].content], ["{}", ""]);
  await chat.say("handoff");
  assert.deepEqual([chat.messages.at(-1).name, chat.custom("handoff")], ["billing", [{ agent: "billing" }]]);
  await assertSameAfterReload(chat);
});

test("an error, trying again and regenerating", async () => {
  const chat = new Chat();
  await chat.say("tools");
  chat.setMessages(chat.messages.slice(0, 1));
  await chat.runAgent();
  assert.equal(chat.messages.length, 6);
  await chat.say("outage");
  await chat.runAgent();
  assert.equal(chat.events.filter((event) => event.code === "model_error").length, 2);
  await assertSameAfterReload(chat);
});

test("following after a reload, and cancelling", async () => {
  const first = new Chat();
  const until = randomUUID();
  await first.say("hello");
  const left = first.say(`wait ${until}`);
  await eventually(() => first.events.at(-1).type === "TOOL_CALL_END");
  first.abortRun();
  await left;
  const chat = first.again();
  const followed = chat.runAgent();
  await eventually(() => chat.events.at(-1)?.type === "TOOL_CALL_END");
  writeFileSync(until, "");
  await followed;
  assert.equal(chat.answer, "Results: Waited.");
  await assertSameAfterReload(chat);

  const sent = chat.say("wait for-ever");
  await eventually(() => chat.events.at(-1).type === "TOOL_CALL_END");
  await fetch(`${url}/open/v1/conversations/${chat.threadId}/cancel`, { method: "POST" });
  await sent;
  assert.equal(chat.outcome.type, "cancelled");
});
