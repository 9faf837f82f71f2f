"""ONNX graphs for ONNX Runtime.

`graphs` says which graphs a model becomes, and `tracing` has torch's exporter write them, with
`operators` in place of the quantized layers. `schemes` lays out those layers' codes.
"""
