from onnxpress.cli import main

main()
