/** Who used what. The server sums by day and by key, so a year of many keys stays small. */
import { useState } from "preact/hooks";
import { call, useJson } from "./api";
import { Chart } from "./Chart";
import { count, duration, percent, short } from "./format";
import { Card, type Column, Figure, Meter, Notice, Progress, Table } from "./parts";
import type { Budget, Usage as UsageData, UsageRow } from "./types";

const DAY_MS = 86_400_000;
const dayOf = (time: number) => new Date(time).toISOString().slice(0, 10);
const charged = (row: UsageRow) => row.prompt_tokens - row.cached_tokens + row.completion_tokens;

const COUNTS: Column<UsageRow>[] = [
  { title: "Requests", cell: (row) => count(row.requests), numeric: true },
  { title: "Prompt", cell: (row) => short(row.prompt_tokens), numeric: true },
  { title: "Cached", cell: (row) => short(row.cached_tokens), numeric: true },
  { title: "Output", cell: (row) => short(row.completion_tokens), numeric: true },
  { title: "Reasoning", cell: (row) => short(row.reasoning_tokens), numeric: true },
  { title: "Refused", cell: (row) => count(row.refusals), numeric: true },
  { title: "Waited", cell: (row) => duration(row.waited_ms / 1000), numeric: true },
];

export function Usage() {
  const [from, setFrom] = useState(dayOf(Date.now() - 29 * DAY_MS));
  const [to, setTo] = useState(dayOf(Date.now()));
  const [key, setKey] = useState("");
  const [failure, setFailure] = useState("");
  const path = `/admin/usage?${new URLSearchParams({ from, to, key })}`;
  const days = useJson<UsageData>(`${path}&by=day`);
  const keys = useJson<UsageData>(`${path}&by=key`);
  const exportCsv = () => {
    setFailure("");
    download(`${path}&format=csv`, `usage-${from}-${to}.csv`).catch((e) => setFailure(e.message));
  };
  return (
    <>
      <div class="toolbar">
        <DayInput label="From" day={from} onChange={setFrom} />
        <DayInput label="To" day={to} onChange={setTo} />
        <span class="muted">in UTC</span>
        {key && (
          <button type="button" onClick={() => setKey("")}>
            Only <bdi>{key}</bdi>: show all
          </button>
        )}
        <button type="button" class="end" onClick={exportCsv}>
          Export CSV
        </button>
      </div>
      {failure && <Notice tone="error" title={failure} />}
      <Progress of={days.data ? keys : days} />
      {days.data && keys.data && (
        <>
          <Totals rows={days.data.rows} />
          <DailyChart rows={days.data.rows} />
          <ByKey usage={keys.data} onChoose={setKey} />
          <Card title="By day">
            <Table
              rows={days.data.rows.toReversed()}
              columns={[{ title: "Day", cell: (row) => row.day }, ...COUNTS]}
              rowKey={(row) => row.day}
              empty="Nothing was used on these days."
              pageSize={10}
            />
          </Card>
        </>
      )}
    </>
  );
}

function DayInput(props: { label: string; day: string; onChange: (day: string) => void }) {
  return (
    <label>
      {props.label}
      <input
        type="date"
        value={props.day}
        onChange={({ currentTarget: { value } }) => value && props.onChange(value)}
      />
    </label>
  );
}

function Totals({ rows }: { rows: UsageRow[] }) {
  const sum = (of: (row: UsageRow) => number) => rows.reduce((total, row) => total + of(row), 0);
  const prompt = sum((row) => row.prompt_tokens);
  return (
    <div class="grid four">
      <Figure label="Requests" value={short(sum((row) => row.requests))}>
        {count(sum((row) => row.refusals))} refused
      </Figure>
      <Figure label="Prompt tokens" value={short(prompt)}>
        {percent(prompt ? sum((row) => row.cached_tokens) / prompt : null)} from the cache
      </Figure>
      <Figure label="Output tokens" value={short(sum((row) => row.completion_tokens))}>
        {short(sum((row) => row.reasoning_tokens))} of them reasoning
      </Figure>
      <Figure label="Charged tokens" value={short(sum(charged))}>
        uncached prompt, and output
      </Figure>
    </div>
  );
}

function DailyChart({ rows }: { rows: UsageRow[] }) {
  if (!rows.length) return null;
  const title = "Charged tokens by day";
  return (
    <Card title={title}>
      <Chart
        days
        title={title}
        times={rows.map((row) => Date.parse(row.day) / 1000)}
        format={short}
        lines={[
          { label: "Charged", values: rows.map(charged), color: "accent" },
          { label: "Of which output", values: rows.map((r) => r.completion_tokens), color: "good" },
        ]}
      />
    </Card>
  );
}

function ByKey({ usage, onChoose }: { usage: UsageData; onChoose: (key: string) => void }) {
  const budgets = new Map(usage.budgets.map((budget) => [budget.key, budget]));
  const name = (row: UsageRow) => (
    <button type="button" class="link name" onClick={() => onChoose(row.key)}>
      <bdi>{row.key}</bdi>
    </button>
  );
  return (
    <Card title="By key">
      <Table
        rows={usage.rows.toSorted((a, b) => charged(b) - charged(a))}
        columns={[
          { title: "Key", cell: name },
          ...COUNTS,
          { title: "This month's budget", cell: (row) => <Spent of={budgets.get(row.key)} /> },
        ]}
        rowKey={(row) => row.key}
        empty="No key was used on these days."
        pageSize={10}
      />
    </Card>
  );
}

function Spent({ of }: { of?: Budget }) {
  if (!of) return <span class="muted">no limit</span>;
  return (
    <span class="metered" title={`It renews on ${of.renews}`}>
      <Meter share={of.spent / of.tokens_per_month} label="Budget spent" />
      {short(of.spent)} of {short(of.tokens_per_month)}
    </span>
  );
}

async function download(path: string, name: string) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(await (await call(path)).blob());
  link.download = name;
  link.click();
  URL.revokeObjectURL(link.href);
}
