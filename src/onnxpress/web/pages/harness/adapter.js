import { hasNarrowSubgroups } from "./subgroups.js";

export async function describe() {
  const adapter = await navigator.gpu?.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) return null;
  const { vendor, architecture, description, isFallbackAdapter } = adapter.info;
  const name = description || `${vendor} ${architecture}`.trim() || "unnamed";
  return {
    name,
    software: Boolean(isFallbackAdapter) || /swiftshader|llvmpipe|lavapipe|warp/i.test(name),
    has_fp16: adapter.features.has("shader-f16"),
    narrow_subgroups: hasNarrowSubgroups(adapter),
  };
}
