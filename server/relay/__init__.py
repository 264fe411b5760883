"""`slotserve relay`: a stateless front that asks again when a reply breaks off."""
