/** Is the server healthy, and how near its limit? */
import { Chart, type Line } from "./Chart";
import { count, percent, short } from "./format";
import { Badge, Card, type Column, Figure, Meter, Notice, Table } from "./parts";
import type { Engine, Status } from "./types";

const STAGES = ["Ingress", "Renderer", "Parser", "Engine", "Prefill"];

export function Now({ status }: { status: Status }) {
  const { engines, sessions, tokens_per_s: speed, target_tokens_per_s: target } = status;
  const fullness = engines.length
    ? engines.reduce((sum, engine) => sum + engine.fullness, 0) / engines.length
    : null;
  return (
    <>
      {status.advice.map((advice) => (
        <Notice key={advice.problem} tone={advice.level} title={advice.problem}>
          {advice.action}
        </Notice>
      ))}
      {!status.advice.length && (
        <Notice tone="good" title="All is well.">
          Every stage is running, and new sessions are admitted.
        </Notice>
      )}
      <div class="grid four">
        <Figure label="Live sessions" value={count(sessions.live)}>
          on {engines.length} {engines.length === 1 ? "Engine" : "Engines"}
        </Figure>
        <Figure label="Waiting" value={count(sessions.waiting)}>
          {sessions.paused ? `and ${sessions.paused} admitted, but paused` : "new sessions"}
        </Figure>
        <Figure label="Capacity used" value={percent(fullness)}>
          <Meter share={fullness ?? 0} label="Capacity used" />
        </Figure>
        <Figure label="An agent's speed" value={speed === null ? "–" : `${count(speed)} tokens/s`}>
          {speed === null ? "no reply in the last two minutes" : `the target is ${target}`}
        </Figure>
      </div>
      <History status={status} />
      <div class="grid uneven">
        <Card title="Replicas">
          <Table
            rows={STAGES.filter((stage) => stage in status.replicas)}
            rowKey={(stage) => stage}
            empty="Serve lists no stages while it builds a new config."
            columns={[
              { title: "Stage", cell: (stage) => stage },
              { title: "State", cell: (stage) => <States of={status.replicas[stage] ?? {}} /> },
            ]}
          />
        </Card>
        <Card title="KV cache held by sessions">
          <Table
            rows={engines}
            rowKey={(engine) => engine.name}
            empty="No Engine is running yet."
            columns={engineColumns(status)}
          />
        </Card>
      </div>
    </>
  );
}

function States({ of }: { of: Record<string, number> }) {
  const states = Object.entries(of);
  if (!states.length) return <Badge tone="error">none</Badge>;
  return (
    <>
      {states.map(([state, replicas]) => (
        <Badge key={state} tone={state === "running" ? "good" : "busy"}>
          {replicas} {state === "starting" ? "loading" : state.replaceAll("_", " ")}
        </Badge>
      ))}
    </>
  );
}

function engineColumns({ tiers }: Status): Column<Engine>[] {
  const tier = (title: string, tokens = 0): Column<Engine> => ({
    title,
    cell: (engine) => {
      const held = Math.min(engine.held_tokens, tokens);
      if (!tokens) return <span class="muted">none</span>;
      return (
        <span class="metered">
          <progress max={tokens} value={held} aria-label={title} />
          {short(held)} of {short(tokens)}
        </span>
      );
    },
  });
  return [
    {
      title: "Engine",
      cell: (engine) => (
        <>
          <code>{engine.name}</code> {!engine.answering && <Badge tone="error">no answer</Badge>}
        </>
      ),
    },
    { title: "Sessions", cell: (engine) => count(engine.sessions), numeric: true },
    tier("GPU memory, tokens", tiers?.gpu),
    tier("Host memory, tokens", tiers?.host),
  ];
}

function History({ status }: { status: Status }) {
  const { history } = status;
  const level = (label: string, value: number): Line => ({
    label,
    values: history.at.map(() => value),
    color: "muted",
    dashed: true,
  });
  const chart = (title: string, format: typeof short, ...lines: Line[]) => (
    <Card title={title} aside={<span class="muted">last hour</span>}>
      <Chart title={title} times={history.at} lines={lines} format={format} />
    </Card>
  );
  const output = history.output_tokens_per_s;
  return (
    <div class="grid two">
      {chart(
        "Sessions",
        short,
        { label: "Live", values: history.live, color: "accent" },
        { label: "Waiting", values: history.waiting, color: "warning" },
      )}
      {chart(
        "An agent's speed, tokens/s",
        short,
        { label: "Speed", values: history.tokens_per_s, color: "good" },
        level("Target", status.target_tokens_per_s),
      )}
      {chart(
        "Capacity used",
        percent,
        { label: "Used", values: history.fullness, color: "accent" },
        level("Full", 1),
      )}
      {output &&
        chart("Output of all agents, tokens/s", short, {
          label: "Output",
          values: output,
          color: "accent",
        })}
    </div>
  );
}
