"""From torch to bytes. Nothing here touches a device."""
