"""The compiler, from torch programs to binaries. Nothing here touches a device."""
