// Files in a conversation. Each is a `File`, which IndexedDB keeps as it is.

const MAX_TEXT_BYTES = 1 << 20;

/** "image", "audio", "video" or "text". */
export const kindOf = (file) => file.type.split("/")[0];

export const fromBase64 = (text) => Uint8Array.from(atob(text), (each) => each.charCodeAt(0));

export const toBase64 = (buffer) => btoa(String.fromCharCode(...new Uint8Array(buffer)));

export function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

export const quoted = async (file) => `${file.name}:\n\`\`\`\n${await file.text()}\n\`\`\`\n`;

const urls = new WeakMap();

export function urlOf(file) {
  if (!urls.has(file)) urls.set(file, URL.createObjectURL(file));
  return urls.get(file);
}

/** A copy, since the user's own file may change or move. Text is known by its content: source code has no type. */
export async function readAttachment(file) {
  const bytes = await file.arrayBuffer();
  if (file.size <= MAX_TEXT_BYTES && !/[\0\uFFFD]/.test(new TextDecoder().decode(bytes))) {
    return new File([bytes], file.name, { type: "text/plain" });
  }
  if (["image", "audio", "video"].includes(kindOf(file))) return new File([bytes], file.name, { type: file.type });
  throw new Error("it is not an image, audio, video, or UTF-8 text of up to 1 MiB");
}
