// Each node: what it has, which build it runs, and choosing another.

import { Component, html, withFields } from "../common.js";
import { bytes, duration, Facts, Meter, Note, number, Progress, State } from "./parts.js";

function Device({ device }) {
  const figures = [
    device.id,
    device.tflops &&
      `${device.tflops < 1 ? device.tflops.toFixed(2) : number(device.tflops)} TFLOPS`,
    device.load != null && `${Math.round(100 * device.load)}% load`,
    device.temperature != null && `${Math.round(device.temperature)} °C`,
  ];
  const parts = [
    ["Models", device.held, "weights"],
    ["Other", Math.max(0, device.total - device.held - device.pool_free), "other"],
    ["Free", device.pool_free, "free"],
  ];
  return html`<div class="device">
    <p>${device.name}</p>
    <small>${figures.filter(Boolean).join(" · ")}</small>
    <${Meter} parts=${parts} />
  </div>`;
}

/** What is picked stays picked while the page refreshes, and takes effect only on Apply. */
class BuildChoice extends Component {
  render({ node, builds, onChoose }, { picked }) {
    const apply = withFields(async ({ build }) => {
      await onChoose(build);
      this.setState({ picked: null });
    });
    return html`<form class="choice" onSubmit=${apply}>
      <label class="field">
        <span>Build choice</span>
        <select name="build" value=${picked ?? node.build_choice}
          onInput=${(event) => this.setState({ picked: event.target.value })}>
          ${builds.map((build) => html`<option value=${build}>${build}</option>`)}
        </select>
      </label>
      <button class=${picked && picked !== node.build_choice ? "primary" : ""}>Apply</button>
    </form>`;
  }
}

function probes(node) {
  const line = ({ build, passed, text }) =>
    html`<p><b class="verdict ${passed ? "good" : "bad"}">${build} ${passed ? "passed" : "failed"}:</b> ${text}</p>`;
  return node.probes.length ? node.probes.map(line) : node.build && "none run";
}

export function Node({ node, builds, onChoose }) {
  const isDown = node.state === "down";
  const facts = [
    ["CPUs", node.resources],
    ["Driver", node.driver ? `NVIDIA ${node.driver}` : node.build && "none"],
    ["Build", node.build],
    ["Probe", probes(node)],
    [
      "Link",
      !isDown && node.bandwidth && `${duration(node.round_trip)}, ${bytes(node.bandwidth)}/s`,
    ],
    ["Received", node.weight_bytes_received && `${bytes(node.weight_bytes_received)} of weights`],
  ];
  return html`<article class="card node ${isDown ? "down" : ""}" aria-label=${node.name}>
    <div>
      <div class="title"><h3><bdi>${node.name}</bdi></h3><${State} state=${node.state} /></div>
      <small>${node.address}</small>
    </div>
    <${Note} tone="bad" text=${node.error !== node.notice && node.error} />
    <${Note} tone="bad" text=${node.switch_error && `It did not take ${node.build_choice}: ${node.switch_error}`} />
    ${node.switching && html`<${Progress} phase=${node.switching} />`}
    ${!isDown && node.devices.map((device) => html`<${Device} key=${device.id} device=${device} />`)}
    <${Facts} facts=${facts} />
    <${BuildChoice} node=${node} builds=${builds} onChoose=${onChoose} />
  </article>`;
}
