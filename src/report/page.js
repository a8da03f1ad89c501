// Fills the page in.

const report = JSON.parse(byId("data").textContent);
const items = (texts) => texts.map((text) => element("li", {}, text));
let redraw = () => {};

function showVerdict() {
  const [, headline, rest] = report.verdict.match(/^(.*?)(?:[.:] |\.?$)(.*)$/s);
  document.title = `${report.title} - vramsim report`;
  byId("title").textContent = `vramsim report: ${report.title}`;
  byId("headline").textContent = headline;
  byId("verdict").textContent = rest.charAt(0).toUpperCase() + rest.slice(1);
  byId("next").hidden = !report.next.length;
  byId("steps").append(...items(report.next));
  byId("command").textContent = report.command ?? "";
  byId("command").hidden = !report.command;
  byId("steps").firstChild?.append(byId("command"));
}

function showRemedies() {
  byId("tried").hidden = !report.remedies.length;
  byId("tried-with").textContent = `With ${report.tried_with}. "Needs" is the smallest size at which the job fits.`;
  const most = Math.max(...report.remedies.map((remedy) => remedy.needs));
  const heads = ["Settings", "Effect", "Fits", "Needs", "", "Peak", "Retries", "Driver time"];
  const row = (remedy) => {
    const bar = element("div", { style: `width: ${(100 * remedy.needs) / most}%` });
    const [fits, needs, peak, retries, time, conf] = remedy.cells;
    const cells = [conf, remedy.effect, fits, needs, bar, peak, retries, time];
    const cell = (content) => element("td", { className: content === bar ? "bar" : "" }, content);
    return element("tr", { className: remedy.colour }, ...cells.map(cell));
  };
  byId("remedies").append(element("tr", {}, ...heads.map((head) => element("th", {}, head))), ...report.remedies.map(row));
}

function showDevice(device) {
  byId("over-time").hidden = !device?.chart.events;
  byId("state").hidden = !device;
  byId("also").hidden = !device?.findings.length;
  if (!device) return;
  byId("findings").replaceChildren(...items(device.findings));
  const chart = device.chart.events ? new Chart(device.chart) : null;
  const buttons = device.states.map((state, index) => element("button", { onclick: () => choose(index) }, state.name));
  const choose = (chosen) => {
    buttons.forEach((button, index) => button.setAttribute("aria-pressed", index === chosen));
    if (chart) chart.shownEvent = device.states[chosen].event;
    redraw = () => {
      chart?.draw();
      drawState(device.states[chosen]);
    };
    redraw();
  };
  const leftOut = device.left_out ? `and ${grouped(device.left_out)} more, which explain --json lists` : "";
  byId("moments").replaceChildren(...buttons, leftOut);
  choose(0);
}

showVerdict();
showRemedies();
byId("device-choice").hidden = report.devices.length < 2;
byId("device").append(...report.devices.map((device) => element("option", {}, device.name)));
byId("device").onchange = () => showDevice(report.devices[byId("device").selectedIndex]);
showDevice(report.devices[0]);
document.body.dataset.drawnMs = Math.round(performance.now());
addEventListener("resize", () => redraw());
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => redraw());
