// Cuts a recording of any length into chunks that end at pauses, where `onnxpress run` cuts it.
const FRAME_SECONDS = 0.02, PAUSE_FRAMES = 15;

// Chunks of at most `seconds` that cover `waveform`, each with the times at which it starts and ends.
export function* splitAtPauses(waveform, rate, seconds) {
  const most = seconds * rate;
  for (let done = 0; done < waveform.length; ) {
    const end = waveform.length - done > most ? done + quietest(waveform.subarray(done, done + most), rate) : waveform.length;
    yield { sound: waveform.subarray(done, end), start: done / rate, end: end / rate };
    done = end;
  }
}

// The middle of the quietest stretch in the second half. Among equals, the last.
function quietest(waveform, rate) {
  const frame = Math.round(FRAME_SECONDS * rate), half = Math.floor(waveform.length / 2);
  const energies = Array.from({ length: Math.floor(half / frame) }, (_, at) =>
    waveform.subarray(half + at * frame, half + (at + 1) * frame).reduce((sum, value) => sum + value * value, 0));
  const width = Math.min(PAUSE_FRAMES, energies.length);
  let best = 0, least = Infinity;
  for (let first = 0; first + width <= energies.length; first++) {
    const energy = energies.slice(first, first + width).reduce((a, b) => a + b);
    if (energy <= least) [best, least] = [first, energy];
  }
  return half + (best + Math.floor(width / 2)) * frame;
}
