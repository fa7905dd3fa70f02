"""Files and data frames to arrays, texts and chats. Every guess about ids and headers is here."""
