import { useChat } from "@ai-sdk/react";
import {
  DefaultChatTransport,
  getToolName,
  isToolUIPart,
  lastAssistantMessageIsCompleteWithApprovalResponses,
  lastAssistantMessageIsCompleteWithToolCalls,
} from "ai";
import { useEffect, useState } from "react";
import { createRoot } from "react-dom/client";

const SUGGESTIONS = ["Where is my order?", "Refund my order.", "What is my time zone?", "Tell me a long story."];

// The id is all that protects an anonymous chat, so it is random, and stays out of the address bar.
const id = (sessionStorage.chatId ??= crypto.randomUUID());
// With ai=7 the service erases the text of a model that fails. Version 6 cannot, and must leave this out.
const transport = new DefaultChatTransport({ api: "/agent/v1/vercel?ai=7" });

function Chat() {
  const chat = useChat({
    id,
    transport,
    sendAutomaticallyWhen: (state) =>
      lastAssistantMessageIsCompleteWithApprovalResponses(state) || lastAssistantMessageIsCompleteWithToolCalls(state),
    onToolCall: ({ toolCall }) => answerInBrowser(toolCall.toolName, toolCall.toolCallId),
  });
  const [text, setText] = useState("");
  const [loaded, setLoaded] = useState(false);
  const busy = !loaded || chat.status === "submitted" || chat.status === "streaming";

  function answerInBrowser(tool, toolCallId) {
    if (tool === "time_zone") {
      chat.addToolOutput({ tool, toolCallId, output: Intl.DateTimeFormat().resolvedOptions().timeZone });
    }
  }

  async function load() {
    const { messages, running } = await (await fetch(`/agent/v1/vercel/${id}`)).json();
    chat.setMessages(messages);
    if (running) {
      await chat.resumeStream();
      // Once more, in case the answer ended just before the stream was asked for.
      return load();
    }
    for (const part of messages.at(-1)?.parts ?? []) {
      if (part.state === "input-available") answerInBrowser(getToolName(part), part.toolCallId);
    }
    setLoaded(true);
  }

  useEffect(() => void load(), []);
  useEffect(() => void scrollTo(0, document.body.scrollHeight), [chat.messages]);

  function send(event) {
    event.preventDefault();
    if (text.trim() && !busy) {
      chat.sendMessage({ text });
      setText("");
    }
  }

  // A disconnect does not stop the answer, or else a reload would.
  const stop = () => fetch(`/agent/v1/conversations/${id}/cancel`, { method: "POST" });

  function startAgain() {
    delete sessionStorage.chatId;
    location.reload();
  }

  return (
    <>
      <header>
        <h1>Tea shop support</h1>
        <button onClick={startAgain}>New chat</button>
      </header>
      <main aria-busy={busy}>
        {chat.messages.map((message) => (
          <article key={message.id} className={message.role}>
            {message.parts.map((part, position) => (
              <Part key={position} part={part} decide={chat.addToolApprovalResponse} />
            ))}
          </article>
        ))}
        {chat.error && (
          <p role="alert">
            {describe(chat.error)} <button onClick={() => chat.regenerate()}>Try again</button>
          </p>
        )}
      </main>
      <footer>
        <nav>
          {SUGGESTIONS.map((suggestion) => (
            <button key={suggestion} disabled={busy} onClick={() => chat.sendMessage({ text: suggestion })}>
              {suggestion}
            </button>
          ))}
        </nav>
        <form onSubmit={send}>
          <input aria-label="Message" placeholder="Message" value={text} onChange={(e) => setText(e.target.value)} />
          {busy ? <button type="button" onClick={stop}>Stop</button> : <button className="main">Send</button>}
        </form>
      </footer>
    </>
  );
}

function Part({ part, decide }) {
  if (part.type === "text") return <p>{part.text}</p>;
  if (!isToolUIPart(part)) return null;
  return (
    <section>
      <code>
        {getToolName(part)} {JSON.stringify(part.input)}
      </code>
      {part.state === "approval-requested" ? (
        <div>
          <button className="main" onClick={() => decide({ id: part.approval.id, approved: true })}>Approve</button>
          <button onClick={() => decide({ id: part.approval.id, approved: false })}>Deny</button>
        </div>
      ) : (
        <small>{part.state === "output-denied" ? "Denied." : (part.output ?? part.errorText ?? "Working…")}</small>
      )}
    </section>
  );
}

// The service's errors are JSON. The network's are not.
function describe(error) {
  try {
    return JSON.parse(error.message).detail;
  } catch {
    return error.message;
  }
}

createRoot(document.getElementById("root")).render(<Chat />);
