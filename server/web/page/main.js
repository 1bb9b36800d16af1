// Signs in, picks the view that the address names, and keeps it fresh while it can be seen.

import { forgetSession, getJson, hasSession, Refusal, signIn, signOut } from "./api.js";
import { html, update } from "./dom.js";
import { sentence } from "./format.js";
import { GroupView } from "./group.js";
import { JobView } from "./job.js";
import { Overview } from "./overview.js";

const RETRY_MS = 3000;
const SILENT = "The server does not answer. Running jobs go on without it. Trying again…";

const main = document.querySelector("main");
const trouble = document.querySelector("#trouble");
const viewer = document.querySelector("#viewer");
const signOutButton = document.querySelector("#sign-out");

// Unset while a message or the form is shown.
let view;
let wake = () => {};

function show(root) {
  main.replaceChildren(root);
  document.title = "Trainshed";
  update(trouble);
}

const panel = (title, ...content) =>
  html("div", { class: "card panel" }, html("h1", {}, title), content);

function askToSignIn(reason) {
  view = undefined;
  update(viewer);
  signOutButton.hidden = true;
  const token = html("input", { id: "token", type: "password", autocomplete: "off" });
  const problem = html("p", { class: "problem", role: "alert" }, reason && `${sentence(reason)}.`);
  const form = html(
    "form",
    {},
    html("label", { for: "token" }, "Or paste your token"),
    html("div", { class: "buttons" }, token, html("button", { type: "submit" }, "Sign in")),
  );
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    try {
      // People paste the whole of `trainshed login ADDRESS CODE`.
      const word = token.value.trim().split(/\s+/).at(-1);
      if (!/^tsd_[!-~]+$/.test(word)) throw new Refusal(401, "a token starts with tsd_");
      await signIn(word);
      await route();
    } catch (error) {
      update(problem, error instanceof Refusal ? `${sentence(error.message)}.` : "No answer came.");
    }
  });
  const command = html("code", {}, "trainshed dashboard");
  show(panel("Sign in", problem, html("p", {}, "Run ", command, " for a new link."), form));
}

async function route() {
  const place = new URLSearchParams(location.hash.slice(1));
  const link = place.get("link");
  let refused = "";
  if (link !== null) {
    place.delete("link");
    history.replaceState(null, "", `#${place}`);
    view = undefined;
    update(viewer);
    await signIn(encodeURIComponent(link)).catch((error) => {
      refused = error.message;
    });
  }
  if (!hasSession()) return askToSignIn(refused);
  const refreshNow = () => wake();
  const id = place.get("job");
  view = new (!id ? Overview : id.startsWith("g") ? GroupView : JobView)(refreshNow, id);
  show(view.root);
  wake();
}

async function refresh(current) {
  try {
    if (!viewer.textContent) {
      const { user, admin } = await getJson("server");
      update(viewer, user, admin && html("span", { class: "muted" }, " · admin"));
      signOutButton.hidden = false;
    }
    await current.refresh();
    if (current !== view) return 0;
    document.title = view.title ? `${view.title} · Trainshed` : "Trainshed";
    update(trouble);
    return view.period;
  } catch (error) {
    if (current !== view) return 0;
    if (error.status === 401) {
      askToSignIn(hasSession() ? error.message : "");
      forgetSession();
    } else if (error.status === 404) {
      view = undefined;
      show(panel(`${sentence(error.message)}.`, html("a", { href: "#" }, "← All jobs")));
    } else {
      if (!(error instanceof Refusal)) console.warn(error);
      update(trouble, error instanceof Refusal ? sentence(error.message) : SILENT);
    }
    return RETRY_MS;
  }
}

// One refresh at a time, and none for a page that nobody sees.
async function keepFresh() {
  while (true) {
    const woken = new Promise((resolve) => {
      wake = resolve;
    });
    if (view && !document.hidden) setTimeout(wake, await refresh(view));
    await woken;
  }
}

signOutButton.addEventListener("click", () => {
  // The browser has forgotten the session, even if the server cannot be told.
  signOut().catch(() => {});
  askToSignIn("");
});
addEventListener("hashchange", async () => {
  await route();
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
});
addEventListener("resize", () => view?.draw());
document.addEventListener("visibilitychange", () => wake());
await route();
keepFresh();
