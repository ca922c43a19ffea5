// The page's half of check_page_tokens: a bundle's own demo scripts make the tokens.
import runtime from "./runtime.js";

const { AutoTokenizer, Tensor, env } = await import(runtime.transformers);
Object.assign(env, { allowLocalModels: true, allowRemoteModels: false, localModelPath: "/models/", useBrowserCache: false });
let tokens;

export async function load(folder) {
  const { TextTokenizer } = await import(`/models/${folder}/demo/tokens.js`);
  const { text } = await (await fetch(`/models/${folder}/demo/model.json`)).json();
  tokens = new TextTokenizer(await AutoTokenizer.from_pretrained(folder), text);
}

// The graph's inputs for the row or the windows that `method` makes of each item, or the page's refusal.
// As JSON, since Playwright is slow to carry long arrays.
export function feed(method, rows) {
  try {
    const tensors = tokens.feed(rows.map((texts) => tokens[method](...texts)).flatMap((made) => made.rows ?? [made]), Tensor);
    return JSON.stringify(tensors, (_, value) => (value instanceof Tensor ? value.tolist() : typeof value === "bigint" ? Number(value) : value));
  } catch (error) {
    return JSON.stringify({ refusal: error.message });
  }
}
