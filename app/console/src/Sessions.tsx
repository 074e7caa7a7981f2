/** Who is working, who waits, and where each request's time went. */
import { useState } from "preact/hooks";
import { post, useJson } from "./api";
import { count, duration, percent, short, timeOfDay } from "./format";
import { Badge, Card, type Column, Notice, Progress, Table, type Tone } from "./parts";
import type { Listing, RequestRow, Session } from "./types";

const POLL_MS = 5000;
// The parts of a request's time, in order, each with the waits that it sums.
const PARTS = {
  prepare: ["upload", "render", "grammar"],
  wait: ["quota", "admission", "queue"],
  prefill: ["prefill"],
  decode: ["decode"],
};

type Act = (question: string, path: string) => void;

export function Sessions() {
  const listing = useJson<Listing>("/admin/sessions", POLL_MS);
  const [filter, setFilter] = useState("");
  const [failure, setFailure] = useState("");
  const act: Act = (question, path) => {
    if (!confirm(question)) return;
    setFailure("");
    post(path)
      .catch((error) => setFailure(error.message))
      .finally(listing.reload);
  };
  const matches = (...texts: string[]) => texts.join(" ").toLowerCase().includes(filter);
  const unmatched = filter && "Nothing matches the filter.";
  return (
    <>
      <Progress of={listing} />
      {failure && <Notice tone="error" title={failure} />}
      {listing.data && (
        <>
          <div class="toolbar">
            <input
              type="search"
              aria-label="Filter"
              placeholder="Filter by key, client, Engine, state or id"
              onInput={(event) => setFilter(event.currentTarget.value.trim().toLowerCase())}
            />
          </div>
          <Card title="Sessions">
            <Table
              rows={listing.data.sessions.filter((s) =>
                matches(s.key, s.client, s.engine, s.state, s.id),
              )}
              columns={sessionColumns(act)}
              rowKey={(session) => session.id}
              empty={unmatched || "No agent has a session. “Try it” shows how to connect one."}
            />
          </Card>
          <Card title="Open and recent requests" aside={<Legend />}>
            <Table
              rows={listing.data.requests.filter((r) =>
                matches(r.key, r.client, r.state, r.id, r.error),
              )}
              columns={requestColumns(act)}
              rowKey={(request) => request.id}
              empty={unmatched || "No request has come since the Ingress started."}
            />
          </Card>
        </>
      )}
    </>
  );
}

function Name({ text }: { text: string }) {
  return (
    <bdi class="name" title={text}>
      {text || "–"}
    </bdi>
  );
}

function SessionState({ session }: { session: Session }) {
  if (session.running) return <Badge tone="good">working</Badge>;
  if (session.state === "live") return <Badge tone="quiet">idle {duration(session.idle_s)}</Badge>;
  return (
    <>
      <Badge tone={session.state === "paused" ? "error" : "warning"}>
        {session.position ? `number ${session.position} in the queue` : session.state}
      </Badge>
      <div class="muted detail">
        For {duration(session.waited_s)}. {session.reason}
      </div>
    </>
  );
}

function sessionColumns(act: Act): Column<Session>[] {
  const question = (session: Session) =>
    `End this session of ${session.key}? Its open requests fail, and its next one is new.`;
  return [
    { title: "Key", cell: (s) => <Name text={s.key} /> },
    { title: "Client", cell: (s) => <Name text={s.client} /> },
    { title: "State", cell: (s) => <SessionState session={s} /> },
    { title: "Engine", cell: (s) => <code>{s.engine || "–"}</code> },
    { title: "Tokens", cell: (s) => short(s.tokens), numeric: true },
    { title: "Cache hits", cell: (s) => percent(s.hit_rate), numeric: true },
    { title: "Tokens/s", cell: (s) => count(s.tokens_per_s), numeric: true },
    {
      title: "Action",
      numeric: true,
      cell: (s) => (
        <button type="button" onClick={() => act(question(s), `/admin/sessions/${s.id}/end`)}>
          End
        </button>
      ),
    },
  ];
}

function toneOf(request: RequestRow): Tone {
  if (request.open) return "busy";
  if (request.state === "ok") return "good";
  return ["failed", "unavailable"].includes(request.state) ? "error" : "warning";
}

function requestColumns(act: Act): Column<RequestRow>[] {
  const cancel = (request: RequestRow) =>
    act(`Cancel this request of ${request.key}?`, `/admin/requests/${request.id}/cancel`);
  return [
    {
      title: "Started",
      cell: (r) => <span title={`${r.path}, request ${r.id}`}>{timeOfDay(r.started_at)}</span>,
    },
    { title: "Key", cell: (r) => <Name text={r.key} /> },
    { title: "Client", cell: (r) => <Name text={r.client} /> },
    {
      title: "Outcome",
      cell: (r) => (
        <>
          <Badge tone={toneOf(r)}>{r.state.replaceAll("_", " ")}</Badge>
          {r.error && <div class="muted detail">{r.error}</div>}
          {r.adaptations.length > 0 && (
            <div class="muted detail">adapted: {r.adaptations.join(", ")}</div>
          )}
        </>
      ),
    },
    { title: "Prompt", cell: (r) => short(r.tokens.prompt), numeric: true },
    { title: "Output", cell: (r) => short(r.tokens.completion), numeric: true },
    { title: "Time", cell: (r) => <TimeSpent seconds={r.seconds} /> },
    {
      title: "Action",
      numeric: true,
      cell: (r) =>
        r.open && (
          <button type="button" onClick={() => cancel(r)}>
            Cancel
          </button>
        ),
    },
  ];
}

function TimeSpent({ seconds }: { seconds: Record<string, number> }) {
  const total = seconds.total ?? 0;
  const parts = Object.entries(PARTS).map(
    ([part, waits]) => [part, waits.reduce((sum, wait) => sum + (seconds[wait] ?? 0), 0)] as const,
  );
  const text = parts.map(([part, spent]) => `${part} ${duration(spent)}`).join(", ");
  return (
    <span class="metered">
      <span class="parts" role="img" aria-label={text} title={text}>
        {parts.map(([part, spent]) => (
          <i key={part} class={part} style={{ width: `${(100 * spent) / (total || 1)}%` }} />
        ))}
      </span>
      {duration(total)}
    </span>
  );
}

function Legend() {
  return (
    <span class="legend muted">
      {Object.keys(PARTS).map((part) => (
        <span key={part}>
          <i class={part} /> {part}
        </span>
      ))}
    </span>
  );
}
