"""An audit of the privacy claims, by replaying each mechanism on neighbouring inputs. See docs/audit.md."""
