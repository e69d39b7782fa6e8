"""A consortium's own frozen network, as an ONNX graph.

The server chooses the graph, so no ONNX runtime sees it. `graph` reads it as data and holds it to the table of
`operators`, and `running` takes its steps in turn with the torch functions in `arithmetic`. Three things follow:

- An image's features depend on that image alone. No operator draws a number or writes to its input, and a run starts
  from nothing but the graph's constants and the image.
- No image decides which steps are taken, or whether one fails. There is no branch or loop. Shapes, indices and sizes
  never come from pixels, and neither does any integer. The time of a step can still depend on the image's values.
- No file is opened. All tensors are in the graph's own bytes, which the study's hash covers.
"""
