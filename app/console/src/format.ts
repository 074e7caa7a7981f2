const NOTHING = "–";
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const clock = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });

type Maybe = number | null | undefined;

export const short = (value: Maybe) => (value == null ? NOTHING : compact.format(value));
export const count = (value: Maybe) => (value == null ? NOTHING : whole.format(value));
export const percent = (share: Maybe) => (share == null ? NOTHING : `${Math.round(100 * share)}%`);
export const timeOfDay = (unixTime: number) => clock.format(1000 * unixTime);

export function duration(seconds: number): string {
  if (seconds === 0) return "0 s";
  if (seconds < 1) return `${Math.round(1000 * seconds)} ms`;
  if (seconds < 90) return `${Number(seconds.toFixed(seconds < 10 ? 1 : 0))} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}
