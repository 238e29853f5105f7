"""The interfaces that make up a `Task`. A caller that needs only one of them can be typed by that one."""
