"""The routes from storage to the device, and the choice among them."""
