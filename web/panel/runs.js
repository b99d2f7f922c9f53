// Remembers the settings that each run was queued with, to tell whether a report is out of date.
import { api } from "../../../scripts/api.js";
import { app } from "../../../scripts/app.js";
import { isOurs } from "./widget.js";

const MOST_ENTRIES = 100;
/** Maps a run's id to each node's settings as they were queued. */
const queued = new Map();
/** Maps a node's key and output to the latest run that gave the output. Node objects do not survive an undo. */
const origins = new Map();
/** For an output that this page did not queue, maps the same key to the settings when it was first shown. */
const firstShown = new Map();
let running;
let answered = Promise.resolve();
/** Sends "refused" when the server leaves out all or part of a run. */
export const runs = new EventTarget();

function remember(map, key, value) {
  map.delete(key);
  map.set(key, value);
  if (map.size > MOST_ENTRIES) map.delete(map.keys().next().value);
}

/** The node's key in ComfyUI's tables of outputs and previews. */
export function keyOf(node) {
  return node.graph === app.rootGraph ? `${node.id}` : `${node.graph?.id}:${node.id}`;
}

/** The subgraph nodes that contain this graph. */
function holdersOf(graph) {
  return allNodes().filter((node) => node.subgraph === graph);
}

/** The values and links of the node and of all that feeds it. */
function settingsOf(node) {
  const nodes = new Set([node]);
  const settings = [];
  for (const each of nodes) { // The loop also visits the nodes that it adds.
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
