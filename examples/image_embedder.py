"""Make an int8 image embedder with a free batch size, and compare some images with it.

    python examples/image_embedder.py facebook/dinov2-base out a.jpg b.jpg --pooling cls
    python examples/image_embedder.py google/siglip-base-patch16-224 out a.jpg b.jpg

Of SigLIP only the vision tower is exported. The build alone is `onnxpress build MODEL -o out`.
"""

import argparse

import numpy as np

import onnxpress


def main(model, output, images, pooling=None):
    result = onnxpress.build(model, output, task="image-feature-extraction", pooling=pooling)
    (file,) = result.files
    print(f"{file.path}: {file.size / 1e6:.1f} MB, cosine {file.fidelity.agreement:.4f} with the original's embeddings")

    vectors = np.array([prediction.vector for prediction in onnxpress.load(output)(images)])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    for image, likeness in zip(images, vectors @ vectors[0], strict=True):
        print(f"{likeness:.3f} {image}")
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a Hub id or a folder")
    parser.add_argument("output")
    parser.add_argument("images", nargs="+", help="each is compared with the first")
    parser.add_argument("--pooling", choices=["cls", "mean", "pooler"])
    raise SystemExit(0 if main(**vars(parser.parse_args())).passed else 1)
