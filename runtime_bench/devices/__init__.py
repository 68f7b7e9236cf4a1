"""The devices that programs run on.

Each kind of hardware has a `Device`, which finds it, a `Session`, which calls a loaded binary, and
a `Clock`, which times a session. The last two are apart so that timing adds nothing to a call.
"""
