// Remembers what each run was given, to tell whether a report is still that of the workflow on the screen.
import { api } from "../../../scripts/api.js";
import { app } from "../../../scripts/app.js";
import { isOurs } from "./widget.js";

const KEPT = 100;
/** By a run's id: each node's settings as they were queued. */
const queued = new Map();
/** By a node and its output: the latest run that gave it. An undo makes new nodes, and brings the outputs back. */
const origins = new Map();
/** By the same: the settings when it was first shown, for an output that this page did not queue. */
const firstShown = new Map();
let running;
let answered = Promise.resolve();
/** Sends "refused" when the server leaves out all or part of a run. */
export const runs = new EventTarget();

function remember(map, key, value) {
  map.delete(key);
  map.set(key, value);
  if (map.size > KEPT) map.delete(map.keys().next().value);
}

function keyOf(node) {
  return node.graph === app.rootGraph ? `${node.id}` : `${node.graph?.id}:${node.id}`;
}

/** The nodes that stand for a subgraph. */
function holdersOf(graph) {
  return allNodes().filter((node) => node.subgraph === graph);
}

/** The values and links of the node and of all that feeds it. */
function settingsOf(node) {
  const nodes = new Set([node]);
  const settings = [];
  for (const each of nodes) { // It grows on the way.
    const links = (each.inputs ?? []).map(({ link }) => each.graph.links.get(link));
    const feeding = links.filter(Boolean).flatMap((l) => each.graph.getNodeById(l.origin_id) ?? holdersOf(each.graph));
    const isInside = each.subgraph && each.subgraph !== node.graph;
    for (const other of [...feeding, ...(isInside ? each.subgraph.nodes : [])]) nodes.add(other);
    const values = (each.widgets ?? []).filter((w) => w.serialize !== false && w.options?.serialize !== false);
    settings.push([each.type, each.mode, values.map((w) => w.value), links.map((l) => [l?.origin_id, l?.origin_slot])]);
  }
  return JSON.stringify(settings);
}

function allNodes() {
  return (app.rootGraph ? [app.rootGraph, ...app.rootGraph.subgraphs.values()] : []).flatMap((graph) => graph.nodes);
}

export function ourNodes() {
  return allNodes().filter((node) => isOurs(node.comfyClass));
}

const queuePrompt = api.queuePrompt.bind(api);
api.queuePrompt = (...values) => (answered = queueAndNote(values));

/** A run that fails at once may say so before the server has answered the request that queued it. */
export function whenNoted(then) {
  answered.then(then, then);
}

async function queueAndNote(values) {
  const settings = new Map(ourNodes().map((node) => [keyOf(node), [node, settingsOf(node)]]));
  const note = ({ prompt_id: run = Symbol(), node_errors: errors = {} }) => {
    remember(queued, run, settings);
    if (Object.keys(errors).length) runs.dispatchEvent(new CustomEvent("refused", { detail: { run, errors } }));
  };
  const answer = await queuePrompt(...values).catch((error) => {
    note(error.response ?? {});
    throw error;
  });
  note(answer);
  return answer;
}
api.addEventListener("execution_start", ({ detail }) => (running = detail.prompt_id));

export function noteOutput(node, content) {
  remember(origins, keyOf(node) + content, running);
}

export function gaveOutputIn(run, node, content) {
  return origins.get(keyOf(node) + content) === run;
}

/** Whether the run was queued with this very node, and not with one of another tab. */
export function wasIn(run, node) {
  return queued.get(run)?.get(keyOf(node))?.[0] === node;
}

export function hasChangedSince(run, node) {
  const before = queued.get(run)?.get(keyOf(node))?.[1];
  return before !== undefined && before !== settingsOf(node);
}

export function isOutdated(node, content) {
  const key = keyOf(node) + content;
  if (queued.has(origins.get(key))) return hasChangedSince(origins.get(key), node);
  if (!firstShown.has(key)) remember(firstShown, key, settingsOf(node));
  return firstShown.get(key) !== settingsOf(node);
}
