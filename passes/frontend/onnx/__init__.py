"""The ONNX front end. A model becomes a torch module, which is traced and compiled as any other.

Each operator is a small torch function, written from ONNX's specification.
"""
