// Small frames are enlarged without smoothing, to show the pixels that the encoder got.
addEventListener("load", () => {
  for (const image of document.images) image.classList.toggle("small", image.naturalWidth <= 128);
});

const DEFAULT_FPS = 10;

// Draws one column's channels, and returns a function that shows their values at a row.
function setUpPlot(figure, { lines, is_thinned: isThinned }, rowsPerFrame) {
  const paths = figure.querySelectorAll(".line");
  const buttons = figure.querySelectorAll(".legend button");
  let only = null;

  function draw() {
    const drawn = only ? [only] : lines;
    const low = Math.min(...drawn.map((line) => line.low));
    const high = Math.max(...drawn.map((line) => line.high));
    const height = (value) => (high > low ? 3 + (94 * (high - value)) / (high - low) : 50);
    figure.querySelector(".high").textContent = high;
    figure.querySelector(".low").textContent = low;
    lines.forEach((line, index) => {
      const { rows, values } = line;
      const point = (value, n) =>
        value === null ? "" : `${(values[n - 1] ?? null) === null ? "M" : "L"}${rows[n] / rowsPerFrame} ${height(value)}`;
      paths[index].setAttribute("d", drawn.includes(line) ? values.map(point).join("") : "");
      buttons[index].setAttribute("aria-pressed", line === only);
    });
  }

  lines.forEach((line, index) => {
    paths[index].style.stroke = buttons[index].style.color = `hsl(${(220 + 137 * index) % 360} 60% 40%)`;
    buttons[index].addEventListener("click", () => {
      only = line === only ? null : line;
      draw();
    });
  });
  draw();

  return (row) =>
    lines.forEach(({ rows, values }, index) => {
      const at = rows.findLastIndex((own) => own <= row);
      const sign = isThinned && rows[at] !== row ? "≈ " : "";
      buttons[index].querySelector("b").textContent = (values[at] ?? null) === null ? "none" : sign + values[at];
    });
}

function showShot(screen, shots, frame) {
  const [number, seen, decoded, psnr] = shots.findLast(([own]) => own <= frame) ?? shots[0];
  if (screen.querySelector(".shown").textContent === String(number)) return;
  screen.querySelector(".shown").textContent = number;
  screen.querySelector(".seen img").src = seen;
  const image = screen.querySelector(".decoded img");
  if (!image) return;
  image.style.visibility = decoded ? "" : "hidden";
  if (decoded) image.src = decoded;
  screen.querySelector(".psnr").textContent = decoded ? `PSNR ${psnr} dB` : "not this frame";
}

// One source frame drives an episode's pictures, cursor and readouts. Returns the episode's id.
function setUpPlayer(player) {
  const data = JSON.parse(player.querySelector("script").textContent);
  const { first, last, fps, rowsPerFrame, steps, idle } = data;
  const slider = player.querySelector("input");
  const button = player.querySelector(".controls button");
  const screens = player.querySelectorAll(".screen");
  const plots = [...player.querySelectorAll(".column")].map((each, n) => setUpPlot(each, data.plots[n], rowsPerFrame));
  let request = null;

  function show(frame) {
    slider.value = frame;
    const step = steps.findIndex((end) => end >= frame);
    const parts = [
      `frame ${frame}`,
      `row ${frame * rowsPerFrame}`,
      step >= 0 && `latent step ${step}`,
      fps && `${(frame / fps).toFixed(2)} s`,
      idle.some(([start, end]) => start <= frame && frame < end) && "idle",
    ];
    player.querySelector("output").textContent = parts.filter(Boolean).join(" · ");
    player.style.setProperty("--cursor", `${(100 * (frame - first)) / Math.max(1, last - first)}%`);
    screens.forEach((screen, index) => showShot(screen, data.screens[index], frame));
    for (const showValues of plots) showValues(frame * rowsPerFrame);
  }

  function pause() {
    cancelAnimationFrame(request);
    request = null;
    button.textContent = "Play";
  }

  // It goes by the clock, so a slow browser skips frames and keeps the rate.
  function play() {
    let position = slider.valueAsNumber < last ? slider.valueAsNumber : first;
    let before = performance.now();
    button.textContent = "Pause";
    (function advance() {
      const now = performance.now();
      position += ((now - before) / 1000) * (fps ?? DEFAULT_FPS) * player.querySelector("select").value;
      before = now;
      show(Math.min(Math.floor(position), last));
      if (position < last) request = requestAnimationFrame(advance);
      else pause();
    })();
  }

  function seek(frame) {
    pause();
    show(Math.max(first, Math.min(Math.round(frame), last)));
  }

  button.addEventListener("click", () => (request ? pause() : play()));
  slider.addEventListener("input", () => seek(slider.valueAsNumber));
  for (const plot of player.querySelectorAll(".plot")) {
    const follow = (event) => {
      const box = plot.getBoundingClientRect();
      if (event.buttons) seek(first + ((last - first) * (event.clientX - box.left)) / box.width);
    };
    plot.addEventListener("pointerdown", follow);
    plot.addEventListener("pointermove", follow);
  }
  show(first);
  return data.id;
}

const players = new Map([...document.querySelectorAll(".player")].map((player) => [setUpPlayer(player), player]));
