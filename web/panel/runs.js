// Remembers what each run was given, to tell whether a report is still that of the workflow on the screen.
import { api } from "../../../scripts/api.js";
import { app } from "../../../scripts/app.js";
import { isOurs } from "./widget.js";

const KEPT = 100;
/** By a run's id: each node's settings as they were queued. */
const queued = new Map();
/** By a node and its output: the latest run that gave it. An undo makes new nodes, and brings the outputs back. */
const origins = new Map();
let running;

function remember(map, key, value) {
  map.delete(key);
  map.set(key, value);
  if (map.size > KEPT) map.delete(map.keys().next().value);
}

function keyOf(node) {
  return node.graph === app.rootGraph ? `${node.id}` : `${node.graph?.id}:${node.id}`;
}

/** The values and links of the node and of all that feeds it. */
function settingsOf(node) {
  const nodes = new Set([node]);
  const settings = [];
  for (const each of nodes) { // It grows on the way.
    const links = (each.inputs ?? []).map(({ link }) => each.graph.links.get(link));
    links.map((link) => link && each.graph.getNodeById(link.origin_id)).filter(Boolean).forEach((n) => nodes.add(n));
    const values = (each.widgets ?? []).filter((w) => w.serialize !== false && w.options?.serialize !== false);
    settings.push([each.type, each.mode, values.map((w) => w.value), links.map((l) => [l?.origin_id, l?.origin_slot])]);
  }
  return JSON.stringify(settings);
}

export function ourNodes() {
  const graphs = app.rootGraph ? [app.rootGraph, ...app.rootGraph.subgraphs.values()] : [];
  return graphs.flatMap((graph) => graph.nodes).filter((node) => isOurs(node.comfyClass));
}

const queuePrompt = api.queuePrompt.bind(api);
api.queuePrompt = async (...values) => {
  const settings = new Map(ourNodes().map((node) => [keyOf(node), [node, settingsOf(node)]]));
  const answer = await queuePrompt(...values);
  remember(queued, answer.prompt_id, settings);
  return answer;
};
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
  return hasChangedSince(origins.get(keyOf(node) + content), node);
}
