"""Tables in; charts and one HTML page out. Nothing here touches a model."""
