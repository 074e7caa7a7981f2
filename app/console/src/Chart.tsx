import { useEffect, useRef } from "preact/hooks";
import uPlot from "uplot";
import type { Series } from "./types";

export interface Line {
  label: string;
  values: Series;
  color: string; // the name of a CSS variable
  dashed?: boolean;
}

interface Props {
  title: string;
  times: number[];
  lines: Line[];
  format: (value: number | null) => string;
  days?: boolean; // one bar for each day in UTC
}

const HEIGHT = 170;
const darkMode = matchMedia("(prefers-color-scheme: dark)");
const paint = (name: string) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

function options({ lines, format, days }: Props, width: number): uPlot.Options {
  const axis = { stroke: () => paint("muted"), ticks: { show: false }, font: "11px system-ui" };
  const label = new Intl.DateTimeFormat(
    undefined,
    days ? { month: "short", day: "numeric", timeZone: "UTC" } : { timeStyle: "short" },
  );
  const when = (time: number | null) => (time === null ? "–" : label.format(1000 * time));
  const DAY_S = 86_400;
  return {
    width,
    height: HEIGHT,
    cursor: { y: false, drag: { x: false } },
    scales: {
      x: days
        ? { time: false, range: (_, first, last) => [first - DAY_S / 2, last + DAY_S / 2] }
        : {},
      y: { range: (_, __, highest) => [0, 1.1 * highest || 1] },
    },
    axes: [
      {
        ...axis,
        grid: { show: false },
        space: 80,
        size: 28,
        values: (_, times) => times.map(when),
        ...(days && { incrs: [1, 2, 7, 14, 30, 60, 180, 365].map((n) => n * DAY_S) }),
      },
      {
        ...axis,
        grid: { stroke: () => paint("line"), width: 1 },
        values: (_, values) => values.map(format),
      },
    ],
    series: [
      { label: days ? "Day" : "Time", value: (_, time) => when(time) },
      ...lines.map(
        (line): uPlot.Series => ({
          label: line.label,
          stroke: () => paint(line.color),
          fill: line.dashed ? undefined : () => paint(line.color) + (days ? "" : "1c"),
          width: days ? 0 : line.dashed ? 1 : 2,
          dash: line.dashed ? [5, 5] : undefined,
          spanGaps: line.label === "Speed",
          paths: days ? uPlot.paths.bars?.({ size: [0.7, 48] }) : undefined,
          points: { show: false },
          value: (_, value) => format(value),
        }),
      ),
    ],
  };
}

export function Chart(props: Props) {
  const box = useRef<HTMLDivElement>(null);
  const plot = useRef<uPlot | null>(null);
  useEffect(() => {
    const element = box.current as HTMLDivElement;
    const chart = new uPlot(options(props, element.clientWidth), [[]], element);
    const resized = new ResizeObserver(() =>
      chart.setSize({ width: element.clientWidth, height: HEIGHT }),
    );
    const repaint = () => chart.redraw(false, true);
    plot.current = chart;
    resized.observe(element);
    darkMode.addEventListener("change", repaint);
    return () => {
      darkMode.removeEventListener("change", repaint);
      resized.disconnect();
      chart.destroy();
    };
  }, []);
  useEffect(() => plot.current?.setData([props.times, ...props.lines.map((l) => l.values)]));
  return <div class="chart" ref={box} role="img" aria-label={props.title} />;
}
