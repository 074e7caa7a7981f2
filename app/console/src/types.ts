/** The answers of the `/admin` routes. docs/console.md explains their fields. */

export type Series = (number | null)[];

export interface Engine {
  name: string;
  answering: boolean;
  sessions: number;
  cache_tokens: number;
  held_tokens: number;
  fullness: number;
}

export interface Status {
  healthy: boolean;
  advice: { level: "error" | "warning"; problem: string; action: string }[];
  key: { name: string; admin: boolean };
  model: string;
  served_as: string;
  notice: string;
  version: string;
  replicas: Record<string, Record<string, number>>;
  engines: Engine[];
  tiers: { gpu: number; host: number } | null;
  sessions: { live?: number; paused?: number; waiting?: number };
  tokens_per_s: number | null;
  target_tokens_per_s: number;
  history: {
    at: number[];
    live: Series;
    waiting: Series;
    fullness: Series;
    tokens_per_s: Series;
    output_tokens_per_s?: Series;
  };
}

export interface Session {
  id: string;
  key: string;
  client: string;
  state: "live" | "paused" | "waiting" | "reserved";
  engine: string;
  tokens: number;
  running: boolean;
  idle_s: number;
  waited_s: number;
  position: number;
  reason: string;
  hit_rate: number | null;
  tokens_per_s: number | null;
}

export interface RequestRow {
  id: string;
  key: string;
  client: string;
  path: string;
  started_at: number;
  state: string;
  open: boolean;
  error: string;
  tokens: { prompt: number; cached: number; completion: number };
  seconds: Record<string, number>;
  adaptations: string[];
}

export interface Listing {
  sessions: Session[];
  requests: RequestRow[];
}

export interface UsageRow {
  day: string;
  key: string;
  requests: number;
  prompt_tokens: number;
  cached_tokens: number;
  completion_tokens: number;
  reasoning_tokens: number;
  refusals: number;
  waited_ms: number;
}

export interface Budget {
  key: string;
  tokens_per_month: number;
  spent: number;
  renews: string;
}

export interface Usage {
  rows: UsageRow[];
  budgets: Budget[];
}
