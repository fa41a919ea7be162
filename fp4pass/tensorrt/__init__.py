"""The second compiler behind the pass: canonical ops to TensorRT engines.

    model --program.py--> ATen and canonical ops --support.py--> checked for the target
          --definition.py, converters.py--> TensorRT network --export.py--> engine and manifest

Every module here can be imported without TensorRT; only compat.py loads it.
"""
