// Small frames are enlarged without smoothing, to show the pixels that the encoder got.
addEventListener("load", () => {
  for (const image of document.images) image.classList.toggle("small", image.naturalWidth <= 128);
});

// Plays each episode: one position drives its pictures, its cursor and its readout.
for (const player of document.querySelectorAll(".player")) {
  const { frames, rows, steps, screens, fps } = JSON.parse(player.querySelector("script").textContent);
  const slider = player.querySelector("input");
  const button = player.querySelector("button");
  const lastRow = Math.max(1, rows.at(-1));
  let timer = null;

  function show(position) {
    slider.value = position;
    const row = rows[position];
    const step = steps.findIndex((end) => end >= row);
    player.style.setProperty("--cursor", `${(100 * row) / lastRow}%`);
    player.querySelector("output").textContent =
      `frame ${frames[position]} · row ${row} · latent step ${step < 0 ? steps.length : step}`;
    player.querySelectorAll(".screen").forEach((element, index) => {
      const { seen, decoded, psnrs } = screens[index];
      element.querySelector(".seen img").src = seen[position];
      if (!decoded.length) return;
      const isDecoded = position < decoded.length;
      const image = element.querySelector(".decoded img");
      image.style.visibility = isDecoded ? "" : "hidden";
      if (isDecoded) image.src = decoded[position];
      element.querySelector(".psnr").textContent = isDecoded ? `PSNR ${psnrs[position]} dB` : "not this frame";
    });
  }

  function play(isOn) {
    clearInterval(timer);
    timer = isOn ? setInterval(() => show((slider.valueAsNumber + 1) % frames.length), 1000 / fps) : null;
    button.textContent = isOn ? "Pause" : "Play";
  }

  function seek(position) {
    play(false);
    show(position);
  }

  button.addEventListener("click", () => play(!timer));
  slider.addEventListener("input", () => seek(slider.valueAsNumber));
  for (const plot of player.querySelectorAll(".plot")) {
    const follow = (event) => {
      if (!event.buttons) return;
      const box = plot.getBoundingClientRect();
      const distances = rows.map((row) => Math.abs(row - (lastRow * (event.clientX - box.left)) / box.width));
      seek(distances.indexOf(Math.min(...distances)));
    };
    plot.addEventListener("pointerdown", follow);
    plot.addEventListener("pointermove", follow);
  }
  show(0);
}
