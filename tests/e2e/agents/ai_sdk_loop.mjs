// A streamed tool loop in the AI SDK, then a second user message.
// Arguments: the server's URL, the provider, and the two messages.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [url, provider, ...questions] = process.argv.slice(2);
const settings = { baseURL: `${url}/v1`, apiKey: process.env.KIMI_API_KEY };
const providers = {
  openai: createOpenAI(settings),
  "openai-without-store": createOpenAI(settings),
  "openai-compatible": createOpenAICompatible({ ...settings, name: "kimi", includeUsage: true }),
  anthropic: createAnthropic(settings),
};
const options = {
  "openai-without-store": { openai: { store: false } },
  anthropic: { anthropic: { thinking: { type: "adaptive" } } },
};
const tools = {
  get_weather: tool({
    description: "The forecast for a city. ".repeat(50), // fills several blocks of the cache
    inputSchema: z.object({ city: z.string() }),
    execute: async ({ city }) => `Sleet in ${city}`,
  }),
};

const messages = [];
for (const content of questions) {
  messages.push({ role: "user", content });
  const result = streamText({
    model: providers[provider]("kimi"),
    messages,
    tools,
    providerOptions: options[provider],
    stopWhen: stepCountIs(5),
    onError: ({ error }) => {
      console.error(error);
      process.exit(1);
    },
  });
  console.log(await result.text);
  messages.push(...(await result.responseMessages));
}
