"""Finds a script's models and optimizers, and names their tensors.

- An optimizer is known when it is made or steps. A model is known when its outermost module is called.
- If only parts of a model are called, it is the module whose method is running, or else the smallest that
  holds what is trained. Nothing leads from a module to its holder, so `holders` searches the stack and heap.
- A model that is never called, such as an EMA copy, is found and named by the script's `variables`.
- What exists before a `record` block has been made unseen, so the heap is searched for it once.
"""
