// The ways in for a user's table: a chosen file, a drop and a paste. The service reads it, and the page never does.

import { element } from "./dom.js";

// `take(blob, name)` gets the bytes, and the file's name if there is one.
export function listenForTables(take) {
  const [picker, dialog, box] = ["file", "paste-dialog", "pasted"].map(element);

  function takeFrom(transfer) {
    // A spreadsheet copies a picture of the cells beside their text, and a file manager a path beside the file.
    const file = [...transfer.files].find(({ type }) => !type.startsWith("image/"));
    const text = transfer.getData("text/plain");
    if (file) take(file, file.name);
    else if (text.trim()) take(new Blob([text]));
    dialog.close();
  }

  element("choose").addEventListener("click", () => picker.click());
  picker.addEventListener("change", () => {
    const [file] = picker.files;
    // So that the same file can be chosen again, once it is mended.
    picker.value = "";
    if (file) take(file, file.name);
  });

  element("paste").addEventListener("click", () => dialog.showModal());
  element("paste-form").addEventListener("submit", ({ submitter }) => {
    if (submitter.value && box.value.trim()) take(new Blob([box.value]));
  });
  document.addEventListener("paste", (event) => {
    if (event.target.matches?.("#key, [type=number]")) return;
    event.preventDefault();
    takeFrom(event.clipboardData);
  });

  // Text that is dragged within the page is no table.
  let isOwnDrag = false;
  document.addEventListener("dragstart", () => (isOwnDrag = true));
  document.addEventListener("dragend", () => (isOwnDrag = false));
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      if (isOwnDrag) return;
      event.preventDefault();
      document.body.classList.toggle("dropping", type === "dragover");
      if (type === "drop") takeFrom(event.dataTransfer);
    });
  }
}
