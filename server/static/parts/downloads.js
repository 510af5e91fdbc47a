// Tables and charts as files.

import { html } from "../vendor/lit-html.js";
import { button, toast } from "./basics.js";

/** A name that says what a file holds, and differs whenever `identity` does. @type {(words: Json[], identity: Json) => string} */
export function fileName(words, identity) {
  let hash = 0x811c9dc5; // FNV-1a
  for (const byte of new TextEncoder().encode(JSON.stringify([words, identity])))
    hash = Math.imul(hash ^ byte, 0x01000193);
  const readable = words
    .flat()
    .filter((word) => word != null)
    .join("-")
    .replace(/[^\p{L}\p{N}_]+/gu, "-");
  return `${[...readable].slice(0, 60).join("").replace(/-$/, "")}-${(hash >>> 0).toString(36)}`;
}

/** @type {(name: string, content: Blob) => void} */
function save(name, content) {
  const url = URL.createObjectURL(content);
  Object.assign(document.createElement("a"), { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

/** Text that a spreadsheet would run as a formula gets the apostrophe that marks it as text. @type {(value: Json, isNumber?: boolean) => string} */
function csvCell(value, isNumber) {
  if (value == null) return "";
  if (isNumber || typeof value === "number") return `${value}`;
  const text = typeof value === "object" ? JSON.stringify(value) : `${value}`;
  const isFormula = /^([\t\r]|\s*[=+\-@])/.test(text.normalize("NFKC"));
  return `"${isFormula ? "'" : ""}${text.replaceAll('"', '""')}"`;
}

/** @type {(rows: Row[], columns?: string[], numeric?: string[]) => string} */
export function csv(rows, columns = [...new Set(rows.flatMap(Object.keys))], numeric = []) {
  const lines = rows.map((row) => columns.map((name) => csvCell(row[name], numeric.includes(name))).join(","));
  // Readers skip a blank line, and with it a row of one null.
  return `${[columns.map((name) => csvCell(name)).join(","), ...lines].map((line) => line || '""').join("\n")}\n`;
}

/**
 * The buttons are there from the start, so that nothing moves when the answer comes.
 * @template T
 * @param {string} name
 * @param {T | undefined} value
 * @param {(value: T) => string | Promise<string>} table
 * @param {(value: T, format: string) => Promise<Blob>} [image]
 */
export function downloads(name, value, table, image) {
  /** @type {(format: string, content: (value: T, format: string) => Blob | Promise<Blob>) => Content} */
  function one(format, content) {
    async function onclick() {
      try {
        if (format !== "csv") toast("Drawing the chart…");
        save(`${name}.${format}`, await content(/** @type {T} */ (value), format));
      } catch (error) {
        toast(/** @type {Error} */ (error).message);
      }
    }
    return button(format.toUpperCase(), value ? onclick : undefined);
  }
  return html`<span class="group" role="group" aria-label="Download"><span>Download</span>
    ${one("csv", async (own) => new Blob([await table(own)], { type: "text/csv" }))}
    ${image && ["png", "svg", "pdf"].map((format) => one(format, image))}</span>`;
}
