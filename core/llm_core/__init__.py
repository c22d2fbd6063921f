"""Code that two or more of the operator, the runtime and the gateway need.

The subpackages are layered, from the top: `sizing`, `settings`, `http` and `model_files`, `openai`
and `contracts`, `balancing`, then the modules in this directory. Nothing here imports torch. Most
`__init__.py` files import nothing, so that a command pays only for the modules that it uses.
"""
