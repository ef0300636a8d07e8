// The headline figures, and each fault's story.

const STAGE_TONES = {
  detection: "starting",
  slow: "slow",
  "left out": "left out",
  restart: "dead",
  rebuild: "restarting",
  "set-up": "restarting",
  heal: "healing",
  "first step": "training",
};

function tiles(run) {
  const tile = (label, value, note) => el("div", "tile", el("span", "", label), el("b", "", value), el("span", "", note));
  const faults = Object.entries(run.counts);
  const states = STATES.filter((state) => run.states[state]);
  const active = (run.states.training ?? 0) + (run.states.slow ?? 0);
  const others = states.filter((state) => state !== "training").map((state) => `${run.states[state]} ${state}`);
  const left = run.steps && run.phase === "Training" ? `, ${percent(run.step / run.steps)}` : "";
  const held = run.held_out.at(-1);
  const redone = run.steps_redone ? `, ${count(run.steps_redone, "step")} redone` : "";
  return [
    tile("Step", whole(run.step), run.steps ? `of ${whole(run.steps)}${left}` : ""),
    tile("Loss", shown(run.loss, (loss) => loss.toFixed(4)), held ? `${held[2].toFixed(4)} held out` : ""),
    tile("Tokens a second", shown(run.throughput, whole), `${whole(run.tokens)} in all`),
    tile("Replicas training", states.length ? `${active} of ${run.wanted}` : "–", others.join(", ")),
    tile("Faults", whole(faults.reduce((sum, [, n]) => sum + n, 0)), faults.map(([kind, n]) => `${kind} ${n}`).join(", ")),
    tile("Median recovery", shown(run.recovery, duration), run.recovery === null ? "" : `worst ${duration(run.worst_recovery)}`),
    tile("Goodput", shown(run.goodput, percent), `${duration(run.seconds_lost)} lost${redone}`),
  ];
}

function stackGroups(groups) {
  return groups.flatMap(({ procs, stack }) => {
    const more = procs.length > 8 ? ` and ${whole(procs.length - 8)} more` : "";
    return [el("h3", "", `Stack of ${procs.slice(0, 8).join(", ")}${more}`), el("pre", "", stack)];
  });
}

function story(fault, view) {
  const bars = fault.stages.map(([name, seconds]) => {
    const bar = toned(el("i", ""), STAGE_TONES[name]);
    bar.style.flexGrow = seconds / (fault.seconds || 1);
    return bar;
  });
  const stages = fault.stages.map(([name, seconds]) => key(STAGE_TONES[name], `${name} ${duration(seconds)}`));
  const facts = [`At step ${whole(fault.step)}.`, fault.injected && `Injected: ${fault.injected}.`, fault.healed && `Healed ${fault.healed}.`];
  if (fault.restored) facts.push(`The run went on from ${fault.restored}.`);
  if (fault.lost) facts.push(`It made no new step for ${duration(fault.lost)}.`);
  if (fault.awaited) facts.push(`The others waited for its heal: ${fault.awaited}.`);
  const tabs = fault.replica === null ? [] : view.live ? ["Logs", "Processes", "Stacks"] : ["Logs"];
  return el(
    "div",
    "",
    el("h3", "", facts.filter(Boolean).join(" ")),
    bars.length > 0 && el("div", "", el("div", "stages", ...bars), el("div", "keys", ...stages)),
    el("h3", "", "Cause"),
    el("pre", "cause", fault.cause),
    ...stackGroups(fault.stacks),
    ...(fault.log.length ? [el("h3", "", "Last log lines"), el("pre", "log", fault.log.join("\n"))] : []),
    ...tabs.map((label) => button(`${label} of replica ${fault.replica}`, () => view.open(label, `replica-${fault.replica}`))),
  );
}

// A row is kept while its fault is unchanged, so that reading and selecting are not disturbed.
const faultRows = new Map();

function faultRow(run, fault, view) {
  const id = `${run.name} ${run.started} ${fault.number}`;
  const known = faultRows.get(id);
  const version = JSON.stringify({ ...fault, seconds: 0, stages: fault.stages.length });
  let row = known?.row;
  if (known?.version !== version) {
    const rank = fault.rank === null ? "" : `, rank ${fault.rank}`;
    const who = (fault.replica === null ? "the run" : `replica ${fault.replica}${rank}`) + (fault.host ? ` on ${fault.host}` : "");
    const tone = { straggler: "slow", hang: "left out", breakpoint: "left out", silence: "left out" }[fault.kind] ?? "dead";
    const cause = fault.cause.split("\n\nThen: ")[0].trim().split("\n").at(-1);
    const cells = [el("span", "dim", clock(run.started + fault.time)), el("span", "", toned(el("span", "pill", fault.kind), tone))];
    row = el("details", "", el("summary", "", ...cells, el("span", "", who), el("span", "", cause), el("span", "dim")));
    row.ontoggle = () => row.open && row.children.length === 1 && row.append(story(fault, view));
    row.open = known?.row.open ?? false;
    if (row.open) row.append(story(fault, view));
    faultRows.set(id, { version, row });
    if (faultRows.size > 4000) faultRows.delete(faultRows.keys().next().value);
  }
  const outcome = fault.outcome === "" ? "" : `${fault.outcome ?? "going on"}, ${duration(fault.seconds)}`;
  row.firstChild.lastChild.textContent = outcome;
  return row;
}

function faultsPanel(run, view) {
  const inside = run.incidents.filter((fault) => view.shows(fault.time, fault.time + fault.seconds));
  const rows = inside.slice(-200).toReversed().map((fault) => faultRow(run, fault, view));
  const total = run.faults.filter(([time]) => view.shows(time, time)).length;
  if (total > rows.length) rows.push(empty(`These are the newest ${rows.length}. Zoom in for earlier ones.`));
  return rows.length ? rows : [empty(view.zoom ? "No faults in this stretch." : "No faults.")];
}

function newsPanel(run, view) {
  const inside = run.news.filter(([time]) => view.shows(time, time));
  const lines = inside.map(([time, line]) => el("div", "", el("span", "dim", clock(run.started + time)), line));
  return [lines.length ? el("div", "lines", el("div", "", ...lines)) : empty("No events.")];
}
