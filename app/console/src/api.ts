/** Calls to the server. The key stays in this tab, and is no cookie, so no other site can use it. */
import { useCallback, useEffect, useState } from "preact/hooks";

const STORED_KEY = "kimi-serve key";

/** The server's address, with any route prefix. */
export const serverUrl = new URL(".", location.href).href.replace(/\/$/, "");

export class Failure extends Error {
  constructor(
    message: string,
    readonly status = 0,
  ) {
    super(message);
  }
}

export function hasKey(): boolean {
  return sessionStorage.getItem(STORED_KEY) !== null;
}

export function setKey(key: string | null): void {
  if (key === null) sessionStorage.removeItem(STORED_KEY);
  else sessionStorage.setItem(STORED_KEY, key);
}

export async function call(path: string, options: RequestInit = {}): Promise<Response> {
  const key = sessionStorage.getItem(STORED_KEY);
  const headers: Record<string, string> = key ? { authorization: `Bearer ${key}` } : {};
  const response = await fetch(serverUrl + path, { ...options, headers }).catch(() => {
    throw new Failure("The server cannot be reached.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered ${response.status}.`;
  throw new Failure(message, response.status);
}

export async function post<T>(path: string, body: object = {}): Promise<T> {
  return (await call(path, { method: "POST", body: JSON.stringify(body) })).json();
}

export interface Loaded<T> {
  data?: T;
  failure?: Failure;
  reload: () => void;
}

/** Loads a path, and again at each period while the tab is visible. A failure keeps the data. */
export function useJson<T>(path: string, periodMs = 0): Loaded<T> {
  const [state, setState] = useState<{ path?: string; data?: T; failure?: Failure }>({});
  const [round, setRound] = useState(0);
  useEffect(() => {
    let timer = 0;
    let isCurrent = true;
    const load = async (isFirst: boolean) => {
      let isRefused = false;
      try {
        if (isFirst || !document.hidden) {
          const data: T = await (await call(path)).json();
          if (isCurrent) setState({ path, data });
        }
      } catch (error) {
        const failure = error as Failure;
        isRefused = failure.status === 401;
        if (isCurrent) setState((old) => ({ ...(old.path === path ? old : {}), path, failure }));
      }
      if (isCurrent && periodMs && !isRefused) timer = setTimeout(load, periodMs, false);
    };
    load(true);
    return () => {
      isCurrent = false;
      clearTimeout(timer);
    };
  }, [path, periodMs, round]);
  const reload = useCallback(() => setRound((number) => number + 1), []);
  return state.path === path ? { ...state, reload } : { reload };
}
