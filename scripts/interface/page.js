// Functions that run in ComfyUI's page. Python calls them through `Interface.call`.

globalThis.driver = {
  async settle() {
    app.canvas.setDirty(true, true);
    for (let frame = 0; frame < 3; frame++) await new Promise(requestAnimationFrame);
  },

  async configure(settings) {
    for (const [name, value] of Object.entries(settings)) await app.extensionManager.setting.set(name, value);
    await this.settle();
  },

  /** Opens a workflow in a new tab; an empty one without an argument. */
  async open(workflow, name) {
    if (workflow) await app.loadGraphData(workflow, true, true, name);
    else await app.extensionManager.command.execute("Comfy.NewBlankWorkflow");
    await this.settle();
  },

  async openPrompt(prompt, name) {
    await app.loadApiJson(prompt, name);
    await this.settle();
  },

  /** How far below the top of a classic node one of its widgets is drawn. */
  widgetTop(id, name) {
    return app.rootGraph.getNodeById(id).widgets.find((widget) => widget.name === name).y + LiteGraph.NODE_TITLE_HEIGHT;
  },

  /** Closes every tab but the active one, without asking. */
  async closeOthers() {
    const store = app.extensionManager.workflow;
    for (const tab of [...store.openWorkflows]) {
      if (tab.path !== store.activeWorkflow.path) await store.closeWorkflow(tab);
    }
  },

  nodes() {
    return app.rootGraph.nodes.map((node) => ({
      id: Number(node.id),
      type: node.type,
      values: Object.fromEntries(this.widgets(node.id).map(({ name, value }) => [name, value])),
      box: [...node.getBounding()],
      links: Object.fromEntries(node.inputs.map(({ name, link }) => {
        const { origin_id, origin_slot } = app.rootGraph.links.get(link) ?? {};
        return [name, link === null ? null : [Number(origin_id), origin_slot]];
      })),
    }));
  },

  /** The widgets whose values are saved. */
  widgets(id) {
    return (app.rootGraph.getNodeById(id).widgets ?? [])
      .filter((widget) => widget.serialize !== false)
      .map(({ name, value, options }) => ({ name, value, choices: options.values ?? null, most: options.max ?? null }));
  },

  setValues(id, values) {
    const node = app.rootGraph.getNodeById(id);
    for (const [name, value] of Object.entries(values)) {
      const widget = node.widgets.find((widget) => widget.name === name);
      if (!widget) throw new Error(`${node.type} has no widget ${name}`);
      const before = widget.value;
      widget.value = value;
      widget.callback?.(value);
      node.onWidgetChanged?.(name, value, before, widget);
    }
  },

  add(spec, left, top) {
    const node = LiteGraph.createNode(spec.class_type, spec.title ?? undefined);
    if (!node) throw new Error(`There is no node ${spec.class_type}`);
    node.pos = [left, top];
    app.rootGraph.add(node);
    this.setValues(node.id, Object.fromEntries(Object.entries(spec.inputs).filter(([, v]) => !Array.isArray(v))));
    node.setSize([spec.width, Math.max(spec.height, node.computeSize()[1])]);
    return node;
  },

  /** Adds a node to the left of all others, and links it to these inputs: each a node's id and an input's name. */
  feed(spec, inputs) {
    const left = Math.min(...app.rootGraph.nodes.map((node) => node.pos[0]));
    const source = this.add(spec, left - 600, 0);
    for (const [id, name] of inputs) {
      const node = app.rootGraph.getNodeById(id);
      source.connect(0, node, node.findInputSlot(name));
    }
  },

  /** Makes a step for Undo, as the interface does after a click or a key. */
  checkpoint() {
    const tracker = app.extensionManager.workflow.activeWorkflow.changeTracker;
    (tracker.captureCanvasState ?? tracker.checkState).call(tracker);
  },

  /** Collapses these nodes to their titles, and stacks them where the first one is. */
  collapse(ids) {
    const nodes = ids.map((id) => app.rootGraph.getNodeById(id));
    const [left, top] = nodes[0].pos;
    nodes.forEach((node, index) => {
      node.collapse();
      node.pos = [left + 80, top - 50 + 42 * index];
    });
  },

  remove(id) {
    app.rootGraph.remove(app.rootGraph.getNodeById(id));
  },

  /**
   * Builds a workflow from columns of nodes, each as in an API prompt, and gives the id of each by its key.
   * A wire that would cross a column goes over its top, in a lane for its output.
   */
  async build(columns) {
    await this.open();
    const [made, places, edges, lanes] = [{}, {}, [0], []];
    for (const [index, column] of columns.entries()) {
      let [top, width] = [0, 0];
      for (const [key, spec] of Object.entries(column)) {
        const node = (made[key] = this.add(spec, edges[index], top));
        // The Vue renderer's rows are higher than the classic one's.
        top += node.size[1] + 75 + 9 * (node.widgets?.length ?? 0);
        [places[key], width] = [index, Math.max(width, spec.width)];
      }
      edges.push(edges[index] + width + 80);
    }
    for (const [key, spec] of columns.flatMap(Object.entries)) {
      for (const [name, from] of Object.entries(spec.inputs).filter(([, value]) => Array.isArray(value))) {
        const slot = made[key].findInputSlot(name);
        const link = slot >= 0 && made[from[0]].connect(from[1], made[key], slot);
        if (!link) throw new Error(`Cannot link ${key}.${name}`);
        if (places[key] - places[from[0]] < 2) continue;
        if (!lanes.includes(String(from))) lanes.push(String(from));
        const height = -70 - 14 * lanes.indexOf(String(from));
        app.rootGraph.createReroute([edges[places[from[0]] + 1] - 20, height], link);
        app.rootGraph.createReroute([edges[places[key]] - 60, height], link);
      }
    }
    await this.settle();
    return Object.fromEntries(Object.entries(made).map(([key, node]) => [key, Number(node.id)]));
  },

  /** The workflow as it is saved, and as it is sent to the server. */
  async exported() {
    const { workflow, output } = await app.graphToPrompt();
    return JSON.parse(JSON.stringify({ workflow, prompt: output }));
  },

  /** Brings these nodes, or all, into view. Gives the rectangle of the page that they take. */
  async frame(ids, largest = 1) {
    await this.settle();
    const nodes = app.rootGraph.nodes.filter((node) => !ids || ids.includes(Number(node.id)));
    for (const node of nodes) {
      for (const { element } of node.widgets ?? []) if (element) element.dataset.testNode = node.id;
    }
    const boxes = nodes.map((node) => node.getBounding());
    const [left, top] = [0, 1].map((axis) => Math.min(...boxes.map((box) => box[axis])));
    const [right, bottom] = [0, 1].map((axis) => Math.max(...boxes.map((box) => box[axis] + box[axis + 2])));
    const [canvas, margin] = [app.canvas.canvas.getBoundingClientRect(), 125];
    const scale = Math.min(
      largest,
      (canvas.width - 2 * margin) / (right - left),
      (canvas.height - 1.6 * margin) / (bottom - top),
    );
    app.canvas.ds.scale = scale;
    app.canvas.ds.offset = [margin / scale - left, margin / scale - top];
    await this.settle();
    const [width, height] = [(right - left) * scale, (bottom - top) * scale];
    return { x: canvas.x + margin, y: canvas.y + margin, width, height };
  },

  watchRun() {
    const stop = new AbortController();
    this.ran = new Promise((resolve) => {
      const on = (event, outcome) => app.api.addEventListener(event, (e) => resolve(outcome(e.detail)), stop);
      on("execution_success", () => "");
      on("execution_error", (error) => `${error.node_type} failed: ${error.exception_message}`);
    }).finally(() => stop.abort());
  },

  /** Gives the reason why the run failed, or "". */
  async finishRun(milliseconds) {
    const late = new Promise((resolve) => setTimeout(resolve, milliseconds, "The run did not end."));
    const failure = await Promise.race([this.ran, late]);
    await this.settle();
    return failure;
  },
};
