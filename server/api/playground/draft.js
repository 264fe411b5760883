// The message being written: { text, images }, where each image is a data: URL.

import { $, element, say } from "./dom.js";
import { chosenModel } from "./models.js";

// Every turn sends all the images again, in a body of limited size, so a large one is scaled down.
const MAX_BYTES = 2 ** 19, MAX_SIDE = 2048;
const SERVED_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];

let images = [], reading = Promise.resolve();

export const draft = () => ({ text: $("#message").value, images });

/** Resolves once the images that were added have been read. */
export const draftIsReady = () => reading;

export const picture = (src) => Object.assign(element("img", ""), { src, alt: "An attached image" });

export function setDraft(next) {
  if ($("#message").value !== next.text) $("#message").value = next.text;
  images = next.images;
  $("#attachments").replaceChildren(...images.map((url, index) => {
    const button = Object.assign(element("button", "", picture(url)), { type: "button" });
    button.ariaLabel = button.title = `Remove image ${index + 1}`;
    button.addEventListener("click", ({ detail }) => {
      if (detail > 1) return; // a double click's second half, on the image that has moved up
      setDraft({ ...draft(), images: images.filter((_, other) => other !== index) });
      $("#message").focus();
    });
    return button;
  }));
}

async function urlOf(file) {
  const bitmap = await createImageBitmap(file), scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  if (scale === 1 && file.size <= MAX_BYTES && SERVED_TYPES.includes(file.type)) {
    const reader = new FileReader();
    reader.readAsDataURL(file);
    await new Promise((onload, onerror) => Object.assign(reader, { onload, onerror }));
    return reader.result;
  }
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = Object.assign(element("canvas", ""), { width, height });
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, width, height);
  pen.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.85);
}

async function add(files) {
  const model = chosenModel(), refuse = (text) => say($("#refusal"), text);
  refuse("");
  for (const file of files) {
    if (!model?.max_images) return refuse(`${model?.id ?? "This model"} does not read images.`);
    if (images.length >= model.max_images) return refuse(`${model.id} takes no more images than ${model.max_images}.`);
    const url = await urlOf(file).catch(() => refuse(`${file.name} is not a PNG, JPEG, WebP or GIF image.`));
    if (url) setDraft({ ...draft(), images: [...images, url] });
  }
}

function attach([...files]) {
  reading = reading.then(() => add(files));
}

$("#attach").addEventListener("click", () => $("#files").click());
$("#files").addEventListener("change", ({ target }) => {
  attach(target.files);
  target.value = "";
});
addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Office programs put a picture of the text beside the text.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach(files);
});
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault(); // or the browser would leave the page for the file
    document.body.classList.toggle("dropping", type === "dragover");
    if (type === "drop") attach(event.dataTransfer.files);
  });
}
