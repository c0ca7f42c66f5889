"""Converters that run in a process of their own, often in the user's other interpreter.

Each stands alone and suits Python 3.8. It reads request.json in the working folder and writes
answer.json there; `conversion.run_script` is the other end.
"""
