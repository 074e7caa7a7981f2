/** A chat with one tool, the prompt behind it, and how to connect a real agent. */
import { useEffect, useRef, useState } from "preact/hooks";
import { hasKey, serverUrl } from "./api";
import { type Message, promptOf, streamReply } from "./chat";
import { Card, Notice } from "./parts";

const QUESTION = "What is the weather in Lisbon?";
const RESULT = '{"temperature_c": 19, "sky": "clear"}';
const connect = (agent: string) => `kimi-serve connect ${agent} --url ${serverUrl}`;
const AGENTS = {
  "Claude Code": `eval "$(${connect("claude-code")})" && claude`,
  Codex: `${connect("codex")} > ~/.codex/kimi.config.toml && codex --profile kimi`,
  opencode: `${connect("opencode")} > opencode.json && opencode`,
  "Kimi Code": `eval "$(${connect("kimi-code")})" && kimi`,
};

export function TryIt() {
  const [messages, setMessages] = useState<Message[]>([]);
  const [text, setText] = useState(QUESTION);
  const [prompt, setPrompt] = useState("");
  const [failure, setFailure] = useState("");
  const [isRunning, setRunning] = useState(false);
  const turn = useRef<AbortController | null>(null);
  useEffect(() => () => turn.current?.abort(), []);
  const calls = messages.at(-1)?.tool_calls ?? [];

  async function send(event: Event) {
    event.preventDefault();
    const results = calls.map(
      ({ id }): Message => ({ role: "tool", tool_call_id: id, content: text }),
    );
    const history = messages.concat(results.length ? results : { role: "user", content: text });
    turn.current = new AbortController();
    const { signal } = turn.current;
    let reply: Message | undefined;
    setMessages(history);
    setFailure("");
    setRunning(true);
    try {
      setPrompt(await promptOf(history));
      await streamReply(history, signal, (grown) => {
        reply = grown;
        setMessages([...history, grown]);
      });
      setText(reply?.tool_calls ? RESULT : "");
    } catch (error) {
      setMessages(messages); // what was typed stays in its field, to be sent again
      if (!signal.aborted) setFailure((error as Error).message);
    }
    setRunning(false);
  }

  function clear() {
    setMessages([]);
    setPrompt("");
    setText(QUESTION);
  }

  const reset = (
    <button type="button" disabled={isRunning || !messages.length} onClick={clear}>
      New chat
    </button>
  );
  return (
    <div class="grid two top">
      <Card title="Chat" aside={reset}>
        <div class="messages" role="log">
          {messages.map((message, index) => (
            <Bubble key={index} message={message} />
          ))}
          {!messages.length && (
            <p class="empty">The model has one tool, get_weather. You write its result.</p>
          )}
        </div>
        {failure && <Notice tone="error" title={failure} />}
        <form class="toolbar" onSubmit={send}>
          <input
            aria-label={calls.length ? "The tool's result" : "Message"}
            value={text}
            readOnly={isRunning}
            required
            onInput={(event) => setText(event.currentTarget.value)}
          />
          <button type="submit" class="primary" disabled={isRunning}>
            {calls.length && !isRunning ? "Send the result" : "Send"}
          </button>
          {isRunning && (
            <button type="button" onClick={() => turn.current?.abort()}>
              Stop
            </button>
          )}
        </form>
      </Card>
      <div class="grid">
        <Card title="The prompt that the model got">
          {prompt ? <pre class="prompt">{prompt}</pre> : <p class="empty">Send a message first.</p>}
        </Card>
        <Card title="Connect an agent">
          {hasKey() && <p class="muted">Export your key as KIMI_API_KEY first.</p>}
          {Object.entries(AGENTS).map(([agent, line]) => (
            <div key={agent}>
              <h3>{agent}</h3>
              <pre class="command">{line}</pre>
            </div>
          ))}
        </Card>
      </div>
    </div>
  );
}

function Bubble({ message }: { message: Message }) {
  const speaker = { user: "You", assistant: "Model", tool: "Tool result" }[message.role];
  return (
    <article class={`bubble ${message.role}`}>
      <h3>{speaker}</h3>
      {message.reasoning_content && <p class="reasoning">{message.reasoning_content}</p>}
      {message.content && <p>{message.content}</p>}
      {message.tool_calls?.map((call) => (
        <pre key={call.id} class="call">
          {call.function.name}({call.function.arguments})
        </pre>
      ))}
    </article>
  );
}
