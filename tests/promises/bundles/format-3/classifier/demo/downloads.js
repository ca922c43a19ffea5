// Fetches files, and says which one failed or stalled. Transformers.js would wait for ever, or call any failure "not found".
const STALL_SECONDS = 30;
const CRC_TABLE = Int32Array.from({ length: 256 }, (_, byte) => [...Array(8)].reduce((crc) => (crc >>> 1) ^ (crc & 1 ? 0xedb88320 : 0), byte));

export class Downloads {
  #waiting = new Map(); // from each file that is on its way to whether it has begun to come
  #settings = new Map();
  #quietSeconds = 0;
  #clock;

  // `onFailure` gets a sentence. `onBytes` gets a file's name and how much of it has come. `checksums` has
  // the size and the CRC-32 of the model's files, by name: a damaged one may well load, and give wrong answers.
  constructor(onFailure, onBytes = () => {}, checksums = {}) {
    Object.assign(this, { onFailure, onBytes, checksums });
  }

  // Like `fetch`. Transformers.js asks for its settings several times, and gets them from one download.
  fetch = async (address) => {
    const name = fileName(address);
    if (!name.endsWith(".json")) return this.#stream(address, name);
    if (!this.#settings.has(name)) this.#settings.set(name, this.#wholeJson(address, name));
    return new Response(await this.#settings.get(name));
  };

  // For a file that the browser fetches by itself, such as a script. `arrival` settles when it has come.
  async watch(address, arrival) {
    const name = fileName(address);
    this.#begin(name);
    const value = await arrival.catch((error) => this.#fail(name, error.message));
    this.#end(name);
    return value;
  }

  // Nothing more is reported.
  close() {
    clearInterval(this.#clock);
    this.onFailure = () => {};
  }

  async #wholeJson(address, name) {
    const text = await (await this.#stream(address, name)).text();
    try {
      JSON.parse(text);
    } catch {
      this.#fail(name, "it is damaged or cut short. Copy the bundle to the server again");
    }
    return text;
  }

  #check(name, size, crc32) {
    const wanted = this.checksums[name];
    if (!wanted || (size === wanted.size && crc32 === wanted.crc32)) return;
    const [has, needs] = [size, wanted.size].map((count) => count.toLocaleString("en"));
    this.#fail(name, `${size < wanted.size ? `it is cut short, at ${has} of ${needs} bytes` : "it is damaged"}. Copy the bundle to the server again`);
  }

  async #stream(address, name) {
    this.#begin(name);
    // A bundle that is built again keeps its file names, so the server is always asked whether a copy is still good.
    const response = await fetch(address, { cache: "no-cache" }).catch(() => this.#fail(name, "the server could not be reached"));
    if (!response.ok) this.#fail(name, `the server answered ${response.status}`);
    if (response.headers.get("Content-Type")?.startsWith("text/html")) this.#fail(name, "the server sent a web page in its place");
    this.#waiting.set(name, true);
    const reader = response.body.getReader();
    let loaded = 0, crc = 0;
    const pull = async (stream) => {
      const { done, value } = await reader.read().catch(() => this.#fail(name, "the connection broke"));
      if (done) return this.#check(name, loaded, crc), this.#end(name), stream.close();
      if (this.checksums[name]) crc = crc32(value, crc);
      this.#quietSeconds = 0;
      this.onBytes(name, (loaded += value.length));
      stream.enqueue(value);
    };
    return new Response(new ReadableStream({ pull }), { headers: response.headers });
  }

  // One clock for all, since a file may wait its turn behind others. It counts ticks, so a busy thread is no stall.
  #begin(name) {
    this.#waiting.set(name, false);
    this.#quietSeconds = 0;
    this.#clock ??= setInterval(() => {
      if (++this.#quietSeconds < STALL_SECONDS) return;
      const [stalled] = [...this.#waiting].find(([, begun]) => begun) ?? [...this.#waiting][0];
      this.#report(stalled, `nothing came for ${STALL_SECONDS} seconds`);
    }, 1000);
  }

  #end(name) {
    this.#waiting.delete(name);
    if (!this.#waiting.size) this.#clock = clearInterval(this.#clock);
  }

  #report(name, reason) {
    this.onFailure(`Could not download ${name}: ${reason}.`);
    this.close();
  }

  #fail(name, reason) {
    this.#report(name, reason);
    throw new Error(`Could not download ${name}: ${reason}.`);
  }
}

function crc32(bytes, sofar) {
  let crc = ~sofar;
  for (let at = 0; at < bytes.length; at++) crc = CRC_TABLE[(crc ^ bytes[at]) & 255] ^ (crc >>> 8);
  return ~crc >>> 0;
}

const fileName = (address) => new URL(address, import.meta.url).pathname.split("/").at(-1);
