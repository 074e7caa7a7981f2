/** One streamed turn of a chat that has a tool. */
import { call, Failure, post } from "./api";

export interface Message {
  role: "user" | "assistant" | "tool";
  content: string;
  reasoning_content?: string;
  tool_calls?: { id: string; type: "function"; function: { name: string; arguments: string } }[];
  tool_call_id?: string;
}

const TOOLS = [
  {
    type: "function",
    function: {
      name: "get_weather",
      description: "The weather in a city now.",
      parameters: {
        type: "object",
        properties: { city: { type: "string", maxLength: 40 } },
        required: ["city"],
      },
    },
  },
];

/** The text that the model gets for these messages. */
export async function promptOf(messages: Message[]): Promise<string> {
  const { tokens } = await post<{ tokens: number[] }>("/tokenize", { messages, tools: TOOLS });
  return (await post<{ prompt: string }>("/detokenize", { tokens })).prompt;
}

/** Calls `onChange` with the reply so far, each time that it grows. */
export async function streamReply(
  messages: Message[],
  signal: AbortSignal,
  onChange: (reply: Message) => void,
): Promise<void> {
  const body = JSON.stringify({ messages, tools: TOOLS, stream: true });
  const response = await call("/v1/chat/completions", { method: "POST", body, signal });
  const reply: Message = { role: "assistant", content: "" };
  for await (const event of events(response)) {
    if (event.error) throw new Failure(event.error.message);
    const delta = event.choices[0]?.delta ?? {};
    reply.content += delta.content ?? "";
    if (delta.reasoning_content) {
      reply.reasoning_content = (reply.reasoning_content ?? "") + delta.reasoning_content;
    }
    for (const { index, id, function: part } of delta.tool_calls ?? []) {
      reply.tool_calls ??= [];
      reply.tool_calls[index] ??= { id, type: "function", function: { ...part, arguments: "" } };
      reply.tool_calls[index].function.arguments += part.arguments ?? "";
    }
    onChange({ ...reply });
  }
}

async function* events(response: Response) {
  const reader = (response.body as ReadableStream).pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (unread + chunk.value).split("\n");
    unread = lines.pop() ?? "";
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
  throw new Failure("The stream was cut before its end.");
}
