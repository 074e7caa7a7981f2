/** The console's frame: signing in, and choosing a view. */
import { render } from "preact";
import { useEffect, useState } from "preact/hooks";
import { type Failure, hasKey, setKey, useJson } from "./api";
import { Now } from "./Now";
import { Badge, Notice, Progress } from "./parts";
import { Sessions } from "./Sessions";
import { TryIt } from "./TryIt";
import type { Status } from "./types";
import { Usage } from "./Usage";

const VIEWS = { now: "Now", sessions: "Sessions", usage: "Usage", try: "Try it" };
type View = keyof typeof VIEWS;

function useView(): View {
  const [hash, setHash] = useState(location.hash);
  useEffect(() => {
    const follow = () => setHash(location.hash);
    addEventListener("hashchange", follow);
    return () => removeEventListener("hashchange", follow);
  }, []);
  return Object.hasOwn(VIEWS, hash.slice(1)) ? (hash.slice(1) as View) : "now";
}

function signInWith(key: string | null) {
  setKey(key);
  location.reload(); // so that nothing of another key's stays on the page
}

function Console() {
  const view = useView();
  const loaded = useJson<Status>("/admin/status", view === "now" ? 5000 : 20_000);
  const { data: status, failure } = loaded;
  if (failure?.status === 401) return <SignIn failure={hasKey() ? failure : undefined} />;
  return (
    <>
      <header class="bar">
        <h1>
          <img src="console/icon.svg" alt="" /> kimi-serve
        </h1>
        <nav aria-label="Views">
          {Object.entries(VIEWS).map(([id, title]) => (
            <a key={id} href={`#${id}`} aria-current={id === view ? "page" : undefined}>
              {title}
            </a>
          ))}
        </nav>
        {status && (
          <div class="identity">
            <span class="muted">{status.model}</span>
            <Badge tone={status.healthy && !failure ? "good" : "error"}>
              {failure ? "no answer" : status.healthy ? "healthy" : "needs attention"}
            </Badge>
            {hasKey() && (
              <button type="button" onClick={() => signInWith(null)}>
                Sign out <bdi>{status.key.name}</bdi>
              </button>
            )}
          </div>
        )}
      </header>
      <main>
        {view === "now" && <Progress of={loaded} />}
        {view === "now" && status && <Now status={status} />}
        {view === "sessions" && <Sessions />}
        {view === "usage" && <Usage />}
        {view === "try" && <TryIt />}
        {status && (
          <footer class="muted">
            Version {status.version}. {status.notice}{" "}
            {!status.key.admin && "This key sees only its own sessions and usage."}
          </footer>
        )}
      </main>
    </>
  );
}

function SignIn({ failure }: { failure?: Failure }) {
  function submit(event: SubmitEvent) {
    event.preventDefault();
    signInWith(String(new FormData(event.target as HTMLFormElement).get("key")).trim());
  }
  return (
    <form class="card sign-in" onSubmit={submit}>
      <h1>
        <img src="console/icon.svg" alt="" /> kimi-serve
      </h1>
      <label>
        API key
        <input
          name="key"
          type="password"
          pattern="[ -~]+"
          required
          ref={(field) => field?.focus()}
        />
      </label>
      {failure && <Notice tone="error" title={failure.message} />}
      <button type="submit" class="primary">
        Sign in
      </button>
      <p class="muted">The key stays in this tab. An admin key sees every key's work.</p>
    </form>
  );
}

render(<Console />, document.body);
