// The AI SDK's own chat class and transport, which are all of useChat but React.
import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { writeFileSync } from "node:fs";
import { describe, test } from "node:test";
import * as ai6 from "ai6";
import * as ai7 from "ai7";
import { eventually, superviseFor, url } from "./support.mjs";

const clients = [
  ["ai 6", ai6, ""],
  ["ai 7", ai7, "?ai=7"],
  ["ai 7 that does not say so", ai7, ""],
];

for (const [name, ai, query] of clients) {
  class Chat extends ai.AbstractChat {
    constructor({ app = "open", headers, body, messages = [], ...options } = {}) {
      const state = {
        status: "ready",
        messages,
        pushMessage: (message) => (state.messages = [...state.messages, structuredClone(message)]),
        popMessage: () => (state.messages = state.messages.slice(0, -1)),
        replaceMessage: (at, message) => (state.messages = state.messages.with(at, structuredClone(message))),
        snapshot: structuredClone,
      };
      super({
        state,
        transport: new ai.DefaultChatTransport({ api: `${url}/${app}/v1/vercel${query}`, headers, body }),
        sendAutomaticallyWhen: (given) =>
          ai.lastAssistantMessageIsCompleteWithApprovalResponses(given) ||
          ai.lastAssistantMessageIsCompleteWithToolCalls(given),
        ...options,
      });
      this.options = { app, headers, id: this.id };
    }

    async reloaded() {
      const { app, headers, id } = this.options;
      const { messages } = await (await fetch(`${url}/${app}/v1/vercel/${id}`, { headers })).json();
      return new Chat({ ...this.options, messages: await ai.validateUIMessages({ messages }) });
    }

    get parts() {
      return this.lastMessage.parts.filter((part) => part.type !== "step-start");
    }

    get calls() {
      return this.parts.filter(ai.isToolUIPart);
    }

    answers(text) {
      return eventually(() => {
        assert.ifError(this.error);
        return this.status === "ready" && this.parts.at(-1)?.text === text;
      });
    }
  }

  const outline = (chat) =>
    chat.messages.map(({ id, role, parts }) => [
      id,
      role,
      parts.map((part) => [part.type, part.text, part.url, part.input, part.output, part.errorText, part.data]),
    ]);
  const assertSameAfterReload = async (chat) => assert.deepEqual(outline(await chat.reloaded()), outline(chat));

  describe(name, () => {
    test("text, reasoning, calls, results, progress and files", async () => {
      const data = [];
      const chat = new Chat({ onData: (part) => data.push(part.data.text), onToolCall: () => assert.fail() });
      const files = [{ type: "file", mediaType: "image/png", url: "data:image/png;base64,aGk=" }];
      await chat.sendMessage({ text: "hello", files });
      await chat.answers("Seen 2 image/png");
      await chat.sendMessage({ text: "tools" });
      await chat.answers("Results: 4 boxes We sell no gin.");
      const kinds = chat.parts.map((part) => part.type);
      assert.deepEqual(kinds, ["reasoning", "text", "tool-stock", "tool-stock", "file", "text"]);
      assert.deepEqual(chat.calls[0].input, { product: "tea" });
      assert.deepEqual([chat.calls[1].state, chat.calls[1].errorText], ["output-error", "We sell no gin."]);
      assert.deepEqual(data, ["Counting.", "Counting."]);
      await assertSameAfterReload(chat);
    });

    test("a failover", async () => {
      const chat = new Chat();
      await chat.sendMessage({ text: "failover" });
      await chat.answers("Seen 1");
      if (query) {
        assert.equal(chat.parts.length, 1);
      } else {
        const broken = chat.parts.find((part) => part.type === "text");
        assert.equal(broken.text, "A false start… [withdrawn]\n\n");
        assert.ok(broken.providerMetadata.spanwise.withdrawn);
        assert.equal(chat.calls[0].state, "output-error");
      }
      assert.equal((await chat.reloaded()).parts.length, 1);
    });

    for (const scene of ["refund", "delegate"]) {
      test(`${scene}: approved after a reload, and denied`, async () => {
        let chat = new Chat();
        await chat.sendMessage({ text: scene });
        await assertSameAfterReload(chat);
        chat = await chat.reloaded();
        const prefix = scene === "refund" ? "Results: " : "Results: Results: ";
        await chat.addToolApprovalResponse({ id: chat.calls.at(-1).approval.id, approved: true });
        await chat.answers(`${prefix}Refunded 5.`);
        assert.ok(chat.calls.every((call) => call.state === "output-available"));
        await chat.sendMessage({ text: scene });
        await chat.addToolApprovalResponse({ id: chat.calls.at(-1).approval.id, approved: false, reason: "No." });
        await chat.answers(`${prefix}The user denied this call. It did not run. The reason: No.`);
        assert.equal(chat.calls.at(-1).state, "output-denied");
        assert.equal(chat.messages.length, 4);
      });
    }

    test("a new message in place of a decision", async () => {
      const chat = new Chat();
      await chat.sendMessage({ text: "refund" });
      await chat.sendMessage({ text: "never mind" });
      await chat.answers("Seen 4");
    });

    test("a supervisor decides", async () => {
      const owner = randomUUID();
      const chat = new Chat({ id: "1", app: "supervised", headers: { "x-user": owner } });
      await chat.sendMessage({ text: "refund" });
      assert.equal(chat.lastMessage.metadata.mayDecide, false);
      await chat.addToolApprovalResponse({ id: chat.calls[0].approval.id, approved: true });
      await eventually(() => chat.error);
      assert.equal(JSON.parse(chat.error.message).code, "not_an_approver");
      await superviseFor(owner);
      await chat.sendMessage({ text: "thanks" });
      await chat.answers("Seen 5");
      assert.equal((await chat.reloaded()).messages[1].parts.at(-1).text, "Results: Refunded 5.");
    });

    test("tools that run in the client", async () => {
      const asked = [];
      const chat = new Chat({
        body: { tools: { theme: { description: "Set the theme.", parameters: { type: "object" } } } },
        onToolCall: ({ toolCall: { toolName, toolCallId, input } }) => {
          asked.push(toolName);
          const failure = { state: "output-error", errorText: `No ${input.colour}.` };
          chat.addToolOutput({ tool: toolName, toolCallId, ...(toolName === "theme" ? failure : { output: "Porto" }) });
        },
      });
      await chat.sendMessage({ text: "theme" });
      await chat.answers("Results: No green.");
      await chat.sendMessage({ text: "both" });
      await eventually(() => chat.status === "ready" && chat.calls[0].providerExecuted);
      await chat.addToolApprovalResponse({ id: chat.calls[1].approval.id, approved: true });
      await chat.answers("Results: Porto Refunded 5.");
      assert.deepEqual(asked, ["theme", "locate"]);
      await assertSameAfterReload(chat);
    });

    test("a hidden tool, and a handoff", async () => {
      const chat = new Chat();
      await chat.sendMessage({ text: "hidden" });
      assert.deepEqual([chat.calls[0].input, chat.calls[0].output], [{}, null]);
      await chat.sendMessage({ text: "handoff" });
      await chat.answers("Billing here.");
      assert.deepEqual(chat.parts[1].data, { agent: "billing" });
      await assertSameAfterReload(chat);
    });

    test("an error, regenerating and editing", async () => {
      const chat = new Chat();
      await chat.sendMessage({ text: "hello" });
      await chat.regenerate();
      await chat.sendMessage({ text: "hello again", messageId: chat.messages[0].id });
      await chat.answers("Seen 1");
      await chat.sendMessage({ text: "outage" });
      assert.equal(JSON.parse(chat.error.message).code, "model_error");
      await chat.regenerate();
      assert.equal(chat.calls.length, 1);
      await assertSameAfterReload(chat);
      await chat.sendMessage({ text: "edited", messageId: chat.messages[0].id });
      assert.equal(JSON.parse(chat.error.message).code, "cannot_rewind");
    });

    test("resuming, and cancelling", async () => {
      const first = new Chat();
      const until = randomUUID();
      first.sendMessage({ text: `wait ${until}` });
      await eventually(() => first.messages.length === 2 && first.calls[0]?.state === "input-available");
      await first.stop();
      const chat = await first.reloaded();
      const resumed = chat.resumeStream();
      await eventually(() => chat.status === "streaming");
      writeFileSync(until, "");
      await resumed;
      await chat.answers("Results: Waited.");
      await chat.resumeStream();
      await assertSameAfterReload(chat);

      const sent = chat.sendMessage({ text: "wait for-ever" });
      await eventually(() => chat.messages.length === 4 && chat.calls[0]?.state === "input-available");
      await fetch(`${url}/open/v1/conversations/${chat.id}/cancel`, { method: "POST" });
      await sent;
      assert.deepEqual([chat.status, chat.calls[0].state], ["ready", "output-error"]);
    });
  });
}
