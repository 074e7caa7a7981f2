/** The small components that every view uses. */
import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import type { Loaded } from "./api";
import { count } from "./format";

export type Tone = "good" | "warning" | "error" | "quiet" | "busy";

export function Card(props: {
  title: string;
  aside?: ComponentChildren;
  children: ComponentChildren;
}) {
  return (
    <section class="card" aria-label={props.title}>
      <header>
        <h2>{props.title}</h2>
        {props.aside}
      </header>
      {props.children}
    </section>
  );
}

export function Figure(props: { label: string; value: string; children?: ComponentChildren }) {
  return (
    <div class="card figure">
      <h2>{props.label}</h2>
      <strong>{props.value}</strong>
      <div class="muted">{props.children}</div>
    </div>
  );
}

export function Badge(props: { tone: Tone; children: ComponentChildren }) {
  return <span class={`badge ${props.tone}`}>{props.children}</span>;
}

export function Meter(props: { share: number; label: string }) {
  const tone = props.share >= 1 ? "error" : props.share >= 0.85 ? "warning" : "";
  return <progress class={tone} max={1} value={props.share} aria-label={props.label} />;
}

export function Notice(props: { tone: Tone; title: string; children?: ComponentChildren }) {
  return (
    <p class={`notice ${props.tone}`} role={props.tone === "error" ? "alert" : "status"}>
      <strong>{props.title}</strong> {props.children}
    </p>
  );
}

/** Says that something is loading or has failed. It shows nothing once all is well. */
export function Progress({ of }: { of: Loaded<unknown> }) {
  if (!of.failure) return of.data ? null : <p class="empty">Loading…</p>;
  return (
    <Notice tone="error" title={of.failure.message}>
      {of.data ? "What is shown may be out of date. " : ""}
      <button type="button" onClick={of.reload}>
        Try again
      </button>
    </Notice>
  );
}

export interface Column<Row> {
  title: string;
  cell: (row: Row) => ComponentChildren;
  numeric?: boolean;
}

/** Draws one page of its rows, so that thousands stay quick. */
export function Table<Row>(props: {
  rows: Row[];
  columns: Column<Row>[];
  rowKey: (row: Row) => string;
  empty: string;
  pageSize?: number;
}) {
  const { rows, columns, pageSize = 15 } = props;
  const [wanted, setPage] = useState(0);
  if (!rows.length) return <p class="empty">{props.empty}</p>;
  const lastPage = Math.ceil(rows.length / pageSize) - 1;
  const page = Math.min(wanted, lastPage);
  const shown = rows.slice(page * pageSize, (page + 1) * pageSize);
  return (
    <>
      <div class="scroll">
        <table>
          <thead>
            <tr>
              {columns.map((column) => (
                <th key={column.title} scope="col" class={column.numeric ? "number" : ""}>
                  {column.title}
                </th>
              ))}
            </tr>
          </thead>
          <tbody>
            {shown.map((row) => (
              <tr key={props.rowKey(row)}>
                {columns.map((column) => (
                  <td key={column.title} class={column.numeric ? "number" : ""}>
                    {column.cell(row)}
                  </td>
                ))}
              </tr>
            ))}
          </tbody>
        </table>
      </div>
      {lastPage > 0 && (
        <footer class="pages">
          <span class="muted">
            {page * pageSize + 1} to {page * pageSize + shown.length} of {count(rows.length)}
          </span>
          <button type="button" disabled={page === 0} onClick={() => setPage(page - 1)}>
            Previous
          </button>
          <button type="button" disabled={page === lastPage} onClick={() => setPage(page + 1)}>
            Next
          </button>
        </footer>
      )}
    </>
  );
}
