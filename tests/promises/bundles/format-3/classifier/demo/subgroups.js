// On an adapter whose subgroups have 4 lanes, as Chromium's software one has, the pinned onnxruntime-web gets
// MultiHeadAttention wrong from 32 tokens on. On a device without that feature it takes another path, which is right.
export const hasNarrowSubgroups = (adapter) => adapter.features.has("subgroups") && adapter.info.subgroupMaxSize < 8;

export function avoidNarrowSubgroups() {
  const prototype = globalThis.GPUAdapter?.prototype, request = prototype?.requestDevice;
  if (!request) return;
  prototype.requestDevice = function (wanted = {}) {
    const kept = [...(wanted.requiredFeatures ?? [])].filter((name) => !name.includes("subgroup"));
    return request.call(this, hasNarrowSubgroups(this) ? { ...wanted, requiredFeatures: kept } : wanted);
  };
}
