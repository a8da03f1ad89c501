// Uses a report as a reader would, and leaves what it saw in the page for the test to read.
(() => {
  const seen = { errors: [] };
  const find = (selector) => document.querySelector(selector);
  addEventListener("error", (error) => seen.errors.push(error.message));
  addEventListener("securitypolicyviolation", (error) => seen.errors.push(error.blockedURI));

  function point(target, type, share) {
    const box = target.getBoundingClientRect();
    const place = { clientX: box.left + share * box.width, clientY: box.top + 10 };
    target.dispatchEvent(new PointerEvent(type, { pointerId: 1, ...place }));
  }

  // The share of a canvas that has been drawn on.
  function ink(canvas) {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return data.filter((value, index) => index % 4 === 3 && value > 0).length / (data.length / 4);
  }

  function useChart(chart) {
    const range = () => chart.dataset.range.split(" ").map(Number);
    seen.chartInk = ink(chart);
    seen.ranges = [range()];
    point(chart, "pointerdown", 0.25);
    point(chart, "pointermove", 0.5);
    point(chart, "pointerup", 0.5);
    seen.ranges.push(range());
    find("#reset").click();
    seen.ranges.push(range());
  }

  function use() {
    seen.headline = find("h1").textContent;
    seen.remedies = find("#remedies").textContent;
    if (find("#chart").clientWidth) useChart(find("#chart"));
    seen.mapInk = ink(find("#map"));
    point(find("#map"), "pointermove", 0.01);
    seen.mapTip = find("#tip").textContent;
    seen.flames = [find("#flame").textContent];
    find("#flame").children[1].click();
    seen.flames.push(find("#flame").textContent);
    seen.legends = [...document.querySelectorAll("#moments button")].map((button) => {
      button.click();
      return find("#parts").textContent;
    });
    seen.images = document.images.length;
    seen.fetched = performance.getEntriesByType("resource").length;
  }

  addEventListener("load", () => {
    try {
      use();
    } catch (error) {
      seen.errors.push(String(error));
    }
    const note = document.createElement("xmp");
    note.textContent = JSON.stringify(seen).replaceAll("<", "\\u003c");
    document.body.append(note);
  });
})();
